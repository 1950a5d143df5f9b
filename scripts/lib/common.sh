# shellcheck shell=bash
# What every script shares: the checkout, its Python environment, --help, errors and DRY_RUN.

REPO=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/../.." && pwd)
VENV=${VENV:-$REPO/.venv}
[[ $VENV == /* ]] || VENV=$PWD/$VENV

say() { printf '%s\n' "$*" >&2; }

fail() {
  say "error: $*"
  exit 1
}

# Prints the comment at the top of the running script and exits, if the first argument asks for help.
offer_help() {
  if [[ ${1:-} == -h || ${1:-} == --help ]]; then
    awk 'NR > 1 && !/^#/ { exit } NR > 1 && !/^#SBATCH/ { print substr($0, 3) }' "$0"
    exit 0
  fi
}

activate_venv() {
  export VIRTUAL_ENV=$VENV PATH=$VENV/bin:$PATH
}

# An environment that the user or the container image has activated comes before the checkout's.
choose_python() {
  if [[ -z ${VIRTUAL_ENV:-} && -x $VENV/bin/python ]]; then activate_venv; fi
}

is_dry_run() { [[ ${DRY_RUN:-0} != 0 ]]; }

# Prints a command as a line that a shell would read back as the same words.
print_command() {
  local word words=()
  for word; do
    [[ $word =~ ^[[:alnum:]_./:=,@%+-]+$ ]] || word="'${word//\'/\'\\\'\'}'"
    words+=("$word")
  done
  printf '%s\n' "${words[*]}"
}

# Ends the script by becoming the command, so that signals reach it. DRY_RUN=1 prints it instead.
become() {
  if is_dry_run; then
    print_command "$@"
    exit 0
  fi
  exec "$@"
}

# require PROGRAM REMEDY
require() {
  is_dry_run || command -v "$1" >/dev/null || fail "$1 is not on the PATH. $2"
}
