# shellcheck shell=bash
# The two-phase LAMB recipe: its arguments, its formulas, and the order of its phases.

source "$(dirname -- "${BASH_SOURCE[0]}")/records.sh"

# The status of a run that saved and stopped before its last step: sysexits.h's "try again".
UNFINISHED=75

# phase_flagfile PHASE
phase_flagfile() {
  local presets=("$REPO"/configs/presets/*_phase1.flags) file=$REPO/configs/lamb_phase$1.flags
  [[ -z ${PRESET:-} ]] || file=$REPO/configs/presets/${PRESET,,}_phase$1.flags
  presets=("${presets[@]##*/}")
  [[ -f $file ]] || fail "PRESET must be one of ${presets[*]%_phase1.flags}, not '$PRESET'."
  printf '%s\n' "$file"
}

# phase_default PHASE FLAG
phase_default() {
  flag_value "$2" "$REPO/configs/lamb_phase$1.flags" "${flagfiles[$1]}"
}

# Sets the variables that the functions below read. The arrays among them are indexed by phase.
read_lamb_arguments() {
  local phase total_steps=7820 model=large
  precision=fp16 xla=true gpus=8 uneven_batch=()
  for phase in 1 2; do
    flagfiles[phase]=$(phase_flagfile "$phase")
    batch[phase]=$(phase_default "$phase" train_batch_size)
    rate[phase]=$(phase_default "$phase" learning_rate)
    warmup[phase]=$(phase_default "$phase" num_warmup_steps)
    accumulation[phase]=$(phase_default "$phase" num_accumulation_steps)
  done
  eval_batch=$(phase_default 1 eval_batch_size)
  checkpoint_steps=$(phase_default 1 save_checkpoints_steps)
  read_arguments 'batch[1]' 'batch[2]' eval_batch 'rate[1]' 'rate[2]' precision xla gpus \
    'warmup[1]' 'warmup[2]' total_steps checkpoint_steps 'accumulation[1]' 'accumulation[2]' model -- "$@"
  require_counts 'batch[1]' 'batch[2]' gpus total_steps 'accumulation[1]' 'accumulation[2]'
  # These two tell whether a phase is complete, so the script must be the one to set them.
  ! has_further_flag output_dir || fail "Set RESULTS_DIR instead of --output_dir."
  ! has_further_flag num_train_steps || fail "Give the steps as argument 11 instead of --num_train_steps."

  # Phase 2 sees as many sequences as the last tenth of the steps would have seen in phase 1.
  local last_tenth=$((total_steps / 10))
  steps[1]=$((total_steps * 9 / 10))
  steps[2]=$((last_tenth * batch[1] * accumulation[1] / (batch[2] * accumulation[2])))
  config=$(model_config "$model")
  results=$(results_dir lamb "$config")
}

final_checkpoint() { printf '%s\n' "$results/phase_$1/model.ckpt-${steps[$1]}"; }

is_complete() { [[ -f $(final_checkpoint "$1").index ]]; }

is_rehearsal() { is_dry_run || has_further_flag dry_run; }

# Sets `flags` for PHASE, or fails if it cannot run as given.
set_phase_flags() {
  local phase=$1
  ((steps[phase] > 0)) || fail "Phase $phase would have no steps. Raise the steps, argument 11."
  flags=(
    --flagfile="${flagfiles[phase]}" --bert_config_file="$config" --do_train
    --train_batch_size="${batch[phase]}" --num_accumulation_steps="${accumulation[phase]}"
    --learning_rate="${rate[phase]}" --num_warmup_steps="${warmup[phase]}"
    --eval_batch_size="$eval_batch" --save_checkpoints_steps="$checkpoint_steps"
  )
  # Where the ranks do not divide the global batch, their shares differ.
  [[ -z ${uneven_batch[phase]:-} ]] || flags+=(--global_batch_size="${uneven_batch[phase]}" --scale_learning_rate)
  add_precision_flags "$precision" "$xla"
  add_record_flags "$(phase_default "$phase" max_seq_length)" \
    "$(phase_default "$phase" max_predictions_per_seq)" "PHASE${phase}_DATA"
  flags+=("${further_flags[@]}" --num_train_steps="${steps[phase]}" --output_dir="$results/phase_$phase")
}

# Becomes PHASE. Phase 2 starts from phase 1's last weights, unless it runs alone with --init_checkpoint.
become_phase() {
  set_phase_flags "$1"
  if (($1 == 2)) && { [[ ${2:-} == after_phase_1 ]] || ! has_further_flag init_checkpoint; }; then
    if is_complete 1 || is_dry_run; then
      flags+=(--init_checkpoint="$(final_checkpoint 1)")
    elif ! is_rehearsal; then
      fail "Phase 2 starts from $(final_checkpoint 1), which does not exist. Finish phase 1 first."
    fi
  fi
  launch "$gpus" run_pretraining.py "${flags[@]}"
}

# Runs become_phase in a child. Launchers kill their ranks seconds after a signal, which is too soon for a
# large save, so the first signal becomes the trainer's stop file. A second one is passed on.
supervise_phase() {
  local stop_file=$results/phase_$1/STOP child status=0
  become_phase "$@" &
  child=$!
  while kill -0 "$child" 2>/dev/null; do
    if ((${#signals[@]} > 1)); then
      kill -TERM "$child" 2>/dev/null || true
      break
    fi
    if ((${#signals[@]})); then mkdir -p -- "${stop_file%/*}" && : >"$stop_file"; fi
    sleep 0.2 || true
  done
  trap '' INT TERM USR1
  wait "$child" || status=$?
  note_signals
  ((${#signals[@]} == 0)) || rm -f -- "$stop_file"
  return "$status"
}

note_signals() {
  trap 'signals+=(INT)' INT
  trap 'signals+=(TERM)' TERM
  trap 'signals+=(USR1)' USR1
}

# run_phases PHASE...: runs those that are not complete, in order. Leaves the signals it got in `signals`.
run_phases() {
  local phase order=alone
  signals=()
  note_signals
  # A mistake in phase 2's settings should not wait days to be found.
  if ! is_dry_run; then for phase; do is_complete "$phase" || set_phase_flags "$phase"; done; fi
  for phase; do
    if is_complete "$phase"; then
      say "Phase $phase is complete: $(final_checkpoint "$phase")"
    else
      ((${#signals[@]})) || supervise_phase "$phase" "$order"
      if ! is_rehearsal && ! is_complete "$phase"; then
        say "Phase $phase stopped before step ${steps[phase]}. Run the same command to resume."
        exit "$UNFINISHED"
      fi
    fi
    order=after_phase_1
  done
}
