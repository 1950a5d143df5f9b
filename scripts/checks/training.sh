# shellcheck shell=bash
# A tiny training job for the checks of launchers, and ways to follow it.

source "$(dirname -- "${BASH_SOURCE[0]}")/lib.sh"
choose_python
# Open MPI spins while it waits, which starves the other rank on a small or busy machine.
export OMPI_MCA_mpi_yield_when_idle=1

require_mpi_build() {
  [[ $(python -c 'from importlib.metadata import version; print(version("horovod"))') == *.mpi.* ]] ||
    fail "This check needs Horovod with MPI. Run scripts/setup.sh --mpi"
}

# Writes the model to `model`, and the records to PHASE1_DATA. Empties RESULTS_DIR.
prepare_job() {
  model=$work/model.json
  export PHASE1_DATA=$work/records RESULTS_DIR=$work/results BERT_RECIPE_CACHE=$work/cache
  rm -rf "$RESULTS_DIR"
  mkdir "$RESULTS_DIR"
  PYTHONPATH=$REPO TF_CPP_MIN_LOG_LEVEL=3 python - "$model" "$PHASE1_DATA" <<'END'
import pathlib, sys
from tests import synthetic

model, records = map(pathlib.Path, sys.argv[1:])
synthetic.write_config(model)
synthetic.write_records(records, length=128, predictions=20)
END
}

# The step of phase 1's newest checkpoint, or 0.
saved_step() {
  printf '%s\n' 0 "$RESULTS_DIR"/phase_1/model.ckpt-*.index | sed -En 's/^(.*ckpt-)?([0-9]+)(\.index)?$/\2/p' |
    sort -n | tail -n 1
}

has_saved_after() { (($(saved_step) > $1)); }

# wait_for DESCRIPTION COMMAND...: the limit only keeps a broken check from hanging.
wait_for() {
  local deadline=$((SECONDS + 600))
  say "Waiting for $1."
  until "${@:2}"; do
    ((SECONDS < deadline)) || fail "Gave up waiting for $1."
    sleep 1
  done
}

# Makes a network namespace with only a loopback device, which is removed with all that runs in it.
namespaces=()
add_namespace() {
  ((EUID == 0)) || fail "This check makes network namespaces, which needs root."
  require ip "On Debian: apt-get install iproute2"
  ip netns add "$1"
  namespaces+=("$1")
  ip -n "$1" link set lo up
}

clean_up() {
  local namespace
  for namespace in "${namespaces[@]}"; do
    ip netns pids "$namespace" | xargs -r kill -KILL
    ip netns delete "$namespace"
  done
}
