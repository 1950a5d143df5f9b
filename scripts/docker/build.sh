#!/usr/bin/env bash
# Builds the container image.
#
# Usage: scripts/docker/build.sh [options of docker build]
#
#   TARGET                   gpu or cpu (gpu)
#   IMAGE                    the image's name (bert-recipe:<target>)
#   BASE_IMAGE, CUDA_IMAGE   replace the Dockerfile's
#   BUILDER                  docker, podman or buildah (docker)
#   DRY_RUN=1                prints the command
set -euo pipefail
source "$(dirname -- "$(readlink -f -- "$0")")/lib.sh"

BUILDER=${BUILDER:-docker}
require "$BUILDER" "Install it, or set BUILDER to docker, podman or buildah."
become "$BUILDER" build --target "$TARGET" --tag "$IMAGE" \
  ${BASE_IMAGE:+--build-arg "BASE_IMAGE=$BASE_IMAGE"} ${CUDA_IMAGE:+--build-arg "CUDA_IMAGE=$CUDA_IMAGE"} \
  "$@" "$REPO"
