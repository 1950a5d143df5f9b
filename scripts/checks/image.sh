#!/usr/bin/env bash
# Builds the container image with buildah, on a base made by debootstrap, and trains on 2 ranks inside it.
#
# Needs root, buildah and debootstrap, but no container engine, registry or GPU. TARGET=gpu checks the gpu
# target, for which micromamba fetches the CUDA compiler.
set -euo pipefail
source "$(dirname -- "$(readlink -f -- "$0")")/lib.sh"
require buildah "On Debian: apt-get install buildah"
require debootstrap "On Debian: apt-get install debootstrap"

export TARGET=${TARGET:-cpu} BUILDER=buildah BUILDAH_ISOLATION=chroot
export IMAGE=localhost/bert-recipe:$TARGET BASE_IMAGE=localhost/base CUDA_IMAGE=localhost/cuda
export CONTAINERS_STORAGE_CONF=$work/storage.conf
cat >"$CONTAINERS_STORAGE_CONF" <<END
[storage]
driver = "${STORAGE_DRIVER:-overlay}"
graphroot = "$work/storage"
runroot = "$work/run"
END
clean_up() { buildah rm --all >/dev/null; }

has_image() { buildah images --quiet "$1" >/dev/null 2>&1; }

# import_image NAME FOLDER DESTINATION [options of buildah config]
import_image() {
  local container
  container=$(buildah from scratch)
  buildah add --quiet "$container" "$2" "$3"
  buildah config --env PATH=/usr/sbin:/usr/bin:/sbin:/bin "${@:4}" "$container"
  buildah commit --quiet --rm "$container" "$1"
}

if ! has_image "$BASE_IMAGE"; then
  debootstrap --variant=minbase bookworm "$work/debian" >"$work/debootstrap.log"
  # The image should trust the authorities that this machine does, in case packages come through a proxy.
  cp -r --parents /usr/local/share/ca-certificates "$work/debian"
  import_image "$BASE_IMAGE" "$work/debian" / --env PIP_CERT=/etc/ssl/certs/ca-certificates.crt
  rm -rf "$work/debian"
fi
if [[ $TARGET == gpu ]] && ! has_image "$CUDA_IMAGE"; then
  fetch_cuda "$work/cuda"
  import_image "$CUDA_IMAGE" "$work/cuda" /usr/local/cuda
fi
"$REPO/scripts/docker/build.sh" --layers

container=$(buildah from "$IMAGE")
[[ $(buildah run "$container" id -u) != 0 ]] || fail "The image runs as root."
compilers=$(buildah run "$container" bash -c 'type -p cc c++ gcc g++ nvcc || true')
[[ -z $compilers ]] || fail "The image holds a compiler: $compilers"
buildah run "$container" bert-recipe doctor --noallreduce | tee "$work/doctor.log"
[[ $TARGET == cpu ]] || expect "Gloo and NCCL and MPI" "$work/doctor.log"

# As launch.sh does: a user that the image does not know, and a mounted folder for the results.
user=4321
rm -rf "$work/results"
install -d -o "$user" "$work/results"
buildah run --user "$user:$user" --env HOME=/tmp --env USER=caller --volume "$work/results:/results" \
  "$container" horovodrun -np 2 python run_pretraining.py --use_fp16 --init_loss_scale=65536 \
  --num_train_steps=10 --output_dir=/results/demo
[[ $(stat -c %u "$work/results/demo/model.ckpt-10.index") == "$user" ]] || fail "The results are not the user's."
