#!/usr/bin/env bash
# Pre-trains BERT with LAMB: 90% of the steps at length 128, then the rest at length 512.
#
# Usage: scripts/run_pretraining_lamb.sh [ARGUMENT...] [--flags of run_pretraining.py]
#
#    1 batch, phase 1   64        6 precision    fp16      11 steps                   7820
#    2 batch, phase 2   8         7 XLA          true      12 checkpoint interval     100
#    3 eval batch       8         8 GPUs         8         13 accumulation, phase 1   128
#    4 rate, phase 1    7.5e-4    9 warm-up 1    2000      14 accumulation, phase 2   512
#    5 rate, phase 2    5e-4     10 warm-up 2    200       15 model                   large
#
# An empty argument ('') keeps its default. The precision is fp16, manual_fp16, bf16, tf32 or fp32. The
# model is a size in configs/ or a config file.
#
#   DATA_DIR                    where to look for records (data/)
#   PHASE1_DATA, PHASE2_DATA    the records of one phase, instead of looking
#   RESULTS_DIR                 holds phase_1 and phase_2 (results/bert_<model>_lamb)
#   PRESET                      16gb, 32gb, 40gb or 80gb: batches and accumulation for that GPU memory
#   LAUNCHER, LAUNCHER_ARGS     horovodrun, mpirun or srun, and further options for it
#   HOSTS                       such as node1:8,node2:8, beginning with this host
#   DRY_RUN=1                   prints the commands
#
# Running the same command again resumes. The exit status is 75 if the run saved and stopped early.
set -euo pipefail
source "$(dirname -- "$(readlink -f -- "$0")")/lib/lamb.sh"

read_lamb_arguments "$@"
run_phases 1 2
