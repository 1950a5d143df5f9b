#!/usr/bin/env bash
# Runs phase 2 of the LAMB recipe, at length 512. For the arguments, see run_pretraining_lamb.sh --help.
# It starts from phase 1's final checkpoint, or from --init_checkpoint.
set -euo pipefail
source "$(dirname -- "$(readlink -f -- "$0")")/lib/lamb.sh"

read_lamb_arguments "$@"
become_phase 2
