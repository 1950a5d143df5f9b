# shellcheck shell=bash
# Turns a training script's arguments into a command, and starts it on any number of ranks.
#
#   batch=32 precision=fp16 xla=true gpus=8 model=large
#   read_arguments batch precision xla gpus model -- "$@"
#   require_counts gpus
#   config=$(model_config "$model")
#   flags=(--train_batch_size="$batch" --bert_config_file="$config")
#   add_precision_flags "$precision" "$xla"
#   launch "$gpus" run_classifier.py "${flags[@]}" "${further_flags[@]}"

source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"
choose_python

DATA_DIR=${DATA_DIR:-$REPO/data}
flags=()
further_flags=()
# Each rank's command begins with these two, in order. A container changes both.
rank_prefix=()
# A whole path, because the other hosts' shells do not have this one's PATH.
rank_python=$(command -v python || true)
read -ra launcher_options <<<"${LAUNCHER_ARGS:-}"

# read_arguments NAME... -- ARGUMENT...
# Puts the positional arguments into the named variables, which keep their values for an empty or absent
# one. Everything from the first --flag on goes into `further_flags`.
read_arguments() {
  local _names=() _name
  while [[ $1 != -- ]]; do
    _names+=("$1")
    shift
  done
  shift
  offer_help "$@"
  for _name in "${_names[@]}"; do
    [[ ${1---} != --* ]] || break
    [[ -z $1 ]] || printf -v "$_name" %s "$1"
    shift
  done
  [[ ${1---} == --* ]] || fail "Unexpected argument '$1' after ${#_names[@]} positional ones. See --help."
  further_flags=("$@")
}

# Takes variable names. Bash would run a command hidden in a value that reached its arithmetic.
require_counts() {
  local _name
  for _name; do
    [[ ${!_name} =~ ^[1-9][0-9]{0,8}$ ]] || fail "$_name must be a whole number above 0, not '${!_name}'."
  done
}

# Whether the user passed on the flag NAME.
has_further_flag() {
  local word
  for word in "${further_flags[@]}"; do
    [[ $word != "--$1" && $word != "--$1="* ]] || return 0
  done
  return 1
}

# flag_value NAME FLAGFILE...: the last value that the files give the flag.
flag_value() {
  sed -n "s/\r\$//; s/^--$1=//p" "${@:2}" | tail -n 1
}

# Takes a size, such as base, or a config file. Assign the result before use, or `set -e` misses a failure.
model_config() {
  local sizes=("$REPO"/configs/bert_*.json)
  if [[ -f $REPO/configs/bert_$1.json ]]; then
    printf '%s\n' "$REPO/configs/bert_$1.json"
  elif [[ -f $1 ]]; then
    realpath -- "$1"
  else
    sizes=("${sizes[@]##*/bert_}")
    fail "The model '$1' is neither a config file nor one of: ${sizes[*]%.json}."
  fi
}

# add_precision_flags PRECISION XLA: adds to `flags`.
add_precision_flags() {
  case ${1,,} in
    fp16) flags+=(--use_fp16) ;;
    manual_fp16) flags+=(--manual_fp16) ;;
    bf16) flags+=(--use_bf16) ;;
    tf32) flags+=(--nouse_fp16) ;;
    fp32) flags+=(--nouse_fp16 --nouse_tf32) ;;
    *) fail "The precision must be fp16, manual_fp16, bf16, tf32 or fp32, not '$1'." ;;
  esac
  case ${2,,} in
    true) flags+=(--use_xla) ;;
    false) flags+=(--nouse_xla) ;;
    *) fail "XLA must be true or false, not '$2'." ;;
  esac
}

# launch RANKS PROGRAM FLAG...: becomes PROGRAM, a file in the checkout, under $LAUNCHER on $HOSTS.
launch() {
  local ranks=$1 program=$REPO/$2 launcher=()
  shift 2
  [[ -n $rank_python ]] || require python "Run scripts/setup.sh"
  case ${LAUNCHER:-horovodrun} in
    horovodrun)
      if [[ $ranks != 1 || -n ${HOSTS:-}${LAUNCHER:-} ]]; then
        require horovodrun "Run bert-recipe install-horovod"
        launcher=(horovodrun -np "$ranks" ${HOSTS:+-H "$HOSTS"} "${launcher_options[@]}")
      fi
      ;;
    mpirun)
      require mpirun "Install Open MPI, then run bert-recipe install-horovod --mpi"
      # Open MPI would otherwise confine each rank to one core, and allow no more ranks than cores.
      launcher=(mpirun -np "$ranks" -H "${HOSTS:-localhost:$ranks}" --bind-to none --map-by slot)
      ((EUID != 0)) || launcher+=(--allow-run-as-root)
      launcher+=(${LD_LIBRARY_PATH:+-x LD_LIBRARY_PATH} "${launcher_options[@]}")
      ;;
    srun)
      require srun "Run this inside a Slurm allocation."
      launcher=(srun --ntasks="$ranks" --mpi="${SLURM_MPI_TYPE:-pmix}" --kill-on-bad-exit=1)
      # --gpus-per-task would confine each task to its own GPU, where NCCL cannot reach its neighbours.
      [[ -z ${SLURM_GPUS_PER_TASK:-} ]] || launcher+=(--gpu-bind=none)
      launcher+=("${launcher_options[@]}")
      ;;
    *) fail "LAUNCHER must be horovodrun, mpirun or srun, not '$LAUNCHER'." ;;
  esac
  become "${launcher[@]}" "${rank_prefix[@]}" "${rank_python:-python}" "$program" "$@"
}
