#!/usr/bin/env bash
# Builds Horovod with Python 3.12, CMake 4 and GCC 14, in a folder with a space in its name, and runs it.
#
# Needs micromamba, and Python 3.12 as python3.12 or in PYTHON.
set -euo pipefail
source "$(dirname -- "$(readlink -f -- "$0")")/lib.sh"

conda_forge "$work/gcc" gxx=14 cmake=4
export PATH=$work/gcc/bin:$PATH CC=$work/gcc/bin/gcc CXX=$work/gcc/bin/g++
export PYTHON=${PYTHON:-python3.12} VENV="$work/python 3.12" BERT_RECIPE_CACHE=$work/cache
"$REPO/scripts/setup.sh"
activate_venv

{
  python --version
  cmake --version
  readelf -p .comment "$VENV"/lib/python*/site-packages/horovod/tensorflow/mpi_lib*.so
} | tee "$work/versions.log"
expect "Python 3.12" "$work/versions.log"
expect "cmake version 4" "$work/versions.log"
expect "conda-forge gcc 14" "$work/versions.log"
bert-recipe doctor
