#!/usr/bin/env bash
# Runs a command in the container image, as the calling user. Without one, it opens a shell.
#
# Usage: scripts/docker/launch.sh [COMMAND [ARGUMENT...]]
#
# A lone argument is read as a shell command line. The checkout is mounted at /workspace/bert.
#
#   NVIDIA_VISIBLE_DEVICES   the GPUs, such as 0,1 or none (all)
#   RESULTS_DIR              mounted at /results (results/)
#   DATA_DIR                 mounted read-only at /data
#   TARGET, IMAGE            as for build.sh
#   DOCKER_ARGS              further options of docker run
#   DRY_RUN=1                prints the command
set -euo pipefail
source "$(dirname -- "$(readlink -f -- "$0")")/lib.sh"

# mount FOLDER DESTINATION. Docker reads the option as CSV, so quoting lets a path hold any character.
mount() {
  local folder
  folder=$(realpath -m -- "$1")
  options+=(--mount "type=bind,\"source=${folder//\"/\"\"}\",target=$2")
}

options=(--rm --init --interactive --network=host --shm-size=1g --ulimit memlock=-1 --ulimit stack=67108864)
[[ -t 0 && -t 1 ]] && options+=(--tty)
# The image has no account with this user's id, and so no home for it.
options+=(--user "$(id -u):$(id -g)" --env HOME=/tmp --env "USER=${USER:-bert}")

devices=${NVIDIA_VISIBLE_DEVICES:-all}
if [[ $TARGET == gpu ]]; then
  case $devices in
    none | void) ;;
    all) options+=(--gpus all) ;;
    *) options+=(--gpus "\"device=$devices\"") ;;
  esac
  options+=(--env "NVIDIA_VISIBLE_DEVICES=$devices")
  [[ -d /dev/infiniband ]] && options+=(--device /dev/infiniband)
fi

mount "$REPO" /workspace/bert
results=${RESULTS_DIR:-$REPO/results}
is_dry_run || mkdir -p -- "$results"
mount "$results" /results
[[ -z ${RESULTS_DIR:-} ]] || options+=(--env RESULTS_DIR=/results)
if [[ -n ${DATA_DIR:-} ]]; then
  [[ -d $DATA_DIR ]] || is_dry_run || fail "DATA_DIR is $DATA_DIR, which is not a folder."
  mount "$DATA_DIR" /data,readonly
  options+=(--env DATA_DIR=/data)
fi
[[ -z ${PRESET:-} ]] || options+=(--env "PRESET=$PRESET")
read -ra further_options <<<"${DOCKER_ARGS:-}"

if (($# == 0)); then
  set -- bash
elif (($# == 1)) && [[ $1 == *' '* ]]; then
  set -- bash -c "$1"
fi
require docker "Install Docker, with the NVIDIA Container Toolkit for GPUs."
become docker run "${options[@]}" "${further_options[@]}" "$IMAGE" "$@"
