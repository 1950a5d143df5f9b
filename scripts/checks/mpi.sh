#!/usr/bin/env bash
# Trains on 2 ranks under horovodrun over Gloo, horovodrun over MPI, and mpirun. The weights must be equal.
#
# Needs Open MPI, and scripts/setup.sh --mpi.
set -euo pipefail
source "$(dirname -- "$(readlink -f -- "$0")")/training.sh"
require_mpi_build
prepare_job

# train NAME LAUNCHER [LAUNCHER_ARGS]
train() {
  say "Training under ${*:2}."
  RESULTS_DIR=$RESULTS_DIR/$1 LAUNCHER=$2 LAUNCHER_ARGS=${3:-} "$REPO/scripts/run_pretraining_lamb_phase1.sh" \
    4 4 4 1e-3 1e-3 fp16 false 2 1 1 4 100 2 2 "$model" --init_loss_scale=1024 2>&1 | tee "$work/$1.log"
  expect "Ranks +2 on" "$work/$1.log"
}

train gloo horovodrun --gloo
train mpi horovodrun --mpi
train mpirun mpirun

TF_CPP_MIN_LOG_LEVEL=3 python - "$RESULTS_DIR"/{gloo,mpi,mpirun}/phase_1/model.ckpt-3 <<'END'
import sys
import numpy as np
import tensorflow as tf

first, *others = map(tf.train.load_checkpoint, sys.argv[1:])
names = [name for name in first.get_variable_to_shape_map() if name.startswith(("bert/", "cls/"))]
assert names
for other in others:
    for name in names:
        np.testing.assert_array_equal(other.get_tensor(name), first.get_tensor(name), name)
END
