#!/usr/bin/env bash
# Sets up .venv, then runs the tests.
#
# Usage: scripts/test.sh [--all] [pytest arguments]
#
# --all adds the slow tests, and those that download a model or compare against PyTorch. It installs what
# they need under .peers/, so that .venv stays as training needs it.
# Tests that read reference data are skipped unless BERT_RECIPE_TEST_DATA names its folder.
set -euo pipefail
source "$(dirname -- "$(readlink -f -- "$0")")/lib/common.sh"
offer_help "$@"

extras=dev
options=(-n 2 --dist loadfile)
for argument; do
  if [[ $argument == --all ]]; then
    extras=dev,peers
    options=(-m '' "${options[@]}")
  else
    options+=("$argument")
  fi
done

is_dry_run || "$REPO/scripts/setup.sh" --extras="$extras"
activate_venv
if [[ -n ${BERT_RECIPE_TEST_DATA:-} ]]; then
  BERT_RECIPE_TEST_DATA=$(realpath -- "$BERT_RECIPE_TEST_DATA")
fi
cd "$REPO"
unset PYTHONDONTWRITEBYTECODE # The tests start hundreds of processes, and each would compile every module.
export GLIBC_TUNABLES=glibc.malloc.hugetlb=1 # With huge pages they also start sooner.
if [[ $extras == *peers ]] && ! is_dry_run; then
  # Some tests load PyTorch and TensorFlow into one process. Both environments follow constraints.txt.
  PYTHONPATH=$(python -m benchmarks.peer_environments)${PYTHONPATH:+:$PYTHONPATH}
  export PYTHONPATH
fi
become python -m pytest "${options[@]}"
