# shellcheck shell=bash
# What the slow checks share: a folder to work in, and their verdict.

source "$(dirname -- "${BASH_SOURCE[0]}")/../lib/common.sh"
offer_help "$@"

# WORK_DIR keeps a check's environments and logs for the next run.
work=$(realpath -m -- "${WORK_DIR:-$(mktemp -d "${TMPDIR:-/tmp}/bert-recipe-check.XXXXXX")}")
mkdir -p "$work"

# A check that starts daemons or makes namespaces redefines this.
clean_up() { :; }

finish() {
  local status=$?
  clean_up || true
  if ((status)); then
    say "FAILED. The check's files are in $work."
  else
    [[ -n ${WORK_DIR:-} ]] || rm -rf "$work"
    say "Passed."
  fi
}
trap finish EXIT
trap 'exit 130' INT TERM

# expect PATTERN FILE
expect() {
  grep -qE -- "$1" "$2" || fail "Expected '$1' in $2."
}

# Makes a conda-forge environment, unless it is there: conda_forge FOLDER PACKAGE...
conda_forge() {
  require micromamba "This check takes its compiler from conda-forge."
  [[ -d $1/conda-meta ]] || micromamba create --quiet --yes --override-channels -c conda-forge -p "$@"
}

# The least of CUDA 12 that compiles Horovod: fetch_cuda FOLDER
fetch_cuda() {
  conda_forge "$1" cuda-nvcc-tools=12 cuda-nvcc-impl=12 cuda-cudart-dev=12 cuda-cudart-static=12
}
