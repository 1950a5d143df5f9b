#!/usr/bin/env bash
# Runs phase 1 of the LAMB recipe, at length 128. For the arguments, see run_pretraining_lamb.sh --help.
set -euo pipefail
source "$(dirname -- "$(readlink -f -- "$0")")/lib/lamb.sh"

read_lamb_arguments "$@"
become_phase 1
