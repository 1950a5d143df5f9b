#!/usr/bin/env bash
# Makes .venv, installs the pinned dependencies and builds Horovod. A second run skips what is done.
#
# Usage: scripts/setup.sh [--extras=dev,peers] [--gpu] [--mpi] [--rebuild]
#
# All flags but --extras go to `bert-recipe install-horovod`. PYTHON chooses the interpreter of a new
# environment, and VENV its folder. The extra `peers` goes into an environment of its own, under .peers/.
set -euo pipefail
source "$(dirname -- "$(readlink -f -- "$0")")/lib/common.sh"
offer_help "$@"

extras=()
horovod_flags=()
for argument; do
  case $argument in
    --extras=*) IFS=, read -ra extras <<<"${argument#*=}" ;;
    *) horovod_flags+=("$argument") ;;
  esac
done

is_supported() { "$1" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' 2>/dev/null; }

make_venv() {
  local python candidates=(python3 python3.12 python3.11 python3.13)
  [[ -z ${PYTHON:-} ]] || candidates=("$PYTHON")
  for python in "${candidates[@]}"; do
    is_supported "$python" || continue
    say "Making $VENV."
    "$python" -m venv "$VENV" ||
      fail "$python cannot make an environment. On Debian and Ubuntu: apt-get install python3-venv"
    return
  done
  fail "Python 3.11, 3.12 or 3.13 is needed; tried ${candidates[*]}. Install one, and set PYTHON to it."
}

# A stamp holds the checksum of all that decided the last install of the package, or of one extra.
install_once() {
  local requirement=$1 stamp=$VENV/installed-$2.stamp checksum
  checksum=$({ pwd && cat pyproject.toml constraints.txt; } | cksum)
  [[ -f $stamp && $(<"$stamp") == "$checksum" ]] && return
  say "Installing the $2 dependencies."
  "$VENV/bin/python" -m pip install --quiet --disable-pip-version-check -c constraints.txt "${@:3}" \
    -e "$requirement"
  echo "$checksum" >"$stamp"
}

"$VENV/bin/python" -c 'import pip' 2>/dev/null || make_venv
cd "$REPO"
install_once . main
for extra in "${extras[@]}"; do
  if [[ $extra == peers ]]; then
    # PyTorch brings an NCCL that would overwrite TensorFlow's.
    "$VENV/bin/python" -m benchmarks.peer_environments >/dev/null
  else
    install_once ".[$extra]" "$extra" --no-compile # Few of their modules are ever imported.
  fi
done
# The path is relative because pip splits this variable at spaces.
export PIP_CONSTRAINT="${PIP_CONSTRAINT:-} constraints.txt"
exec "$VENV/bin/python" -m bert_recipe install-horovod "${horovod_flags[@]}"
