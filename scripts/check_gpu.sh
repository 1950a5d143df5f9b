#!/usr/bin/env bash
# Checks a machine with GPUs: NCCL, fp16 training, and that all layouts give the same weights. Then it runs
# the benchmark, which names the peers that it skips. The output is also written to results/check_gpu.log.
#
# Usage: scripts/check_gpu.sh [--flags of the benchmark]
#
# DRY_RUN=1 prints the steps.
set -euo pipefail
source "$(dirname -- "$(readlink -f -- "$0")")/lib/common.sh"
offer_help "$@"
cd "$REPO"

if [[ -n ${CUDA_VISIBLE_DEVICES+set} ]]; then
  IFS=, read -ra gpus <<<"$CUDA_VISIBLE_DEVICES"
else
  mapfile -t gpus < <(nvidia-smi -L 2>/dev/null | grep '^GPU ')
fi
if ((${#gpus[@]} == 0)); then
  is_dry_run || fail "No GPU is visible: see nvidia-smi and CUDA_VISIBLE_DEVICES."
  gpus=(0 1)
fi
((${#gpus[@]} > 1)) || say "warning: With one GPU, nothing crosses NCCL."

if ! is_dry_run; then
  mkdir -p results
  exec > >(tee results/check_gpu.log) 2>&1
fi
failures=()
step() {
  say "== $1"
  (become "${@:2}") || failures+=("$1")
}

step "Set-up" scripts/setup.sh --extras=dev --gpu
((${#failures[@]} == 0)) || fail "The set-up failed."
activate_venv
step "NCCL" bert-recipe doctor --require_gpu
step "fp16" horovodrun -np "${#gpus[@]}" python run_pretraining.py --use_fp16 --init_loss_scale=65536
step "Layouts" python -m pytest tests/training/test_layouts.py
step "Benchmark" python -m benchmarks.training "$@"

((${#failures[@]} == 0)) || fail "These steps failed: ${failures[*]}"
is_dry_run || say "Every step passed."
