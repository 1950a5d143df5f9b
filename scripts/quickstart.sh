#!/usr/bin/env bash
# Sets up .venv, then trains the demo with the modern recipe, on 2 ranks in fp16.
#
# Usage: scripts/quickstart.sh [--flags of run_pretraining.py]
set -euo pipefail
source "$(dirname -- "$(readlink -f -- "$0")")/lib/common.sh"
offer_help "$@"

is_dry_run || "$REPO/scripts/setup.sh"
activate_venv
# NCCL refuses two ranks on one GPU.
if [[ $(nvidia-smi -L 2>/dev/null | grep -c '^GPU ') == 1 ]]; then
  say "One GPU cannot hold two ranks, so this demo runs on the CPU. For the GPU: python run_pretraining.py"
  export CUDA_VISIBLE_DEVICES=
fi
become horovodrun -np 2 python "$REPO/run_pretraining.py" --use_fp16 --init_loss_scale=65536 --recipe=modern "$@"
