#!/usr/bin/env bash
# Builds Horovod with NCCL and MPI in a new environment, and shows that it links and loads. Needs no GPU.
#
# Needs Open MPI, and either CUDA 12 in CUDA_HOME or micromamba to fetch it. Downloads about 4 GB.
set -euo pipefail
source "$(dirname -- "$(readlink -f -- "$0")")/lib.sh"

if [[ -z ${CUDA_HOME:-} ]]; then
  export CUDA_HOME=$work/cuda
  fetch_cuda "$CUDA_HOME"
fi
export VENV=$work/venv BERT_RECIPE_CACHE=$work/cache
"$REPO/scripts/setup.sh" --gpu --mpi
activate_venv

ldd -r "$VENV"/lib/python*/site-packages/horovod/tensorflow/mpi_lib*.so >"$work/symbols.log"
expect nvidia/nccl/lib/libnccl.so.2 "$work/symbols.log"
# TensorFlow's own libraries leave some symbols to the Python process that loads them.
if grep -E 'not found|undefined symbol.*mpi_lib' "$work/symbols.log"; then fail "Symbols are unresolved."; fi
LD_BIND_NOW=1 python -c '
import horovod.tensorflow as hvd
assert hvd.nccl_built() and hvd.cuda_built() and hvd.mpi_built()
print("NCCL", hvd.nccl_built())'
bert-recipe doctor
