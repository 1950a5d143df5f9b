# shellcheck shell=bash
# Finds pre-training records under DATA_DIR, in this project's layout or in NVIDIA's.

source "$(dirname -- "${BASH_SOURCE[0]}")/launch.sh"

# Sets `record_sets` to each folder that holds splits of the given LENGTH and PREDICTIONS.
find_record_sets() {
  local path
  record_sets=()
  for path in "$DATA_DIR"{,/*,/*/*}/manifest.json; do
    if grep -qsE "\"max_seq_length\": *$1\b" "$path" && grep -qE "\"max_predictions_per_seq\": *$2\b" "$path"; then
      record_sets+=("${path%/*}")
    fi
  done
  for path in "$DATA_DIR"/tfrecord/lower_case_?_seq_len_"$1"_max_pred_"$2"{,_*}/*/training; do
    if [[ -d $path ]]; then record_sets+=("${path%/*}"); fi
  done
}

# add_record_flags LENGTH PREDICTIONS VARIABLE: adds the data flags to `flags`. VARIABLE names the variable
# that, if set, replaces the search: a folder of splits, or a folder of training records.
add_record_flags() {
  local folder=${!3:-} split training=''
  if has_further_flag input_files_dir || has_further_flag input_file; then return; fi
  if [[ -z $folder ]]; then
    find_record_sets "$1" "$2"
    ((${#record_sets[@]} < 2)) ||
      fail "Several sets of records have length $1. Set $3 to one of:$(printf '\n  %s' "${record_sets[@]}")"
    folder=${record_sets[0]:-}
  fi
  if [[ -z $folder ]]; then
    local problem="$DATA_DIR has no records of length $1 with $2 predictions."
    is_dry_run || fail "$problem Make them with create_pretraining_data.py, or set DATA_DIR or $3."
    say "warning: $problem"
    folder=$DATA_DIR/length_$1
  elif [[ $folder != *://* ]]; then
    [[ -d $folder ]] || is_dry_run || fail "$3 is $folder, which is not a folder."
    folder=$(realpath -ms -- "$folder")
  fi

  for split in train training; do
    if [[ -d $folder/$split ]]; then training=$folder/$split; fi
  done
  flags+=(--input_files_dir="${training:-$folder}")
  for split in eval test; do
    if [[ -d $folder/$split ]]; then
      flags+=(--do_eval --eval_files_dir="$folder/$split")
      break
    fi
  done
}

# results_dir RECIPE CONFIG: it has no timestamp, so that running the same command again resumes.
results_dir() {
  [[ ${RESULTS_DIR:-} != *://* ]] || fail "RESULTS_DIR must be a local folder, not $RESULTS_DIR."
  realpath -ms -- "${RESULTS_DIR:-$REPO/results/$(basename -- "$2" .json)_$1}"
}
