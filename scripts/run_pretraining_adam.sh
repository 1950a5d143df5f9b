#!/usr/bin/env bash
# Pre-trains BERT with Adam, in one phase.
#
# Usage: scripts/run_pretraining_adam.sh [ARGUMENT...] [--flags of run_pretraining.py]
#
#    1 batch        16       6 GPUs                  8          11 accumulation   1
#    2 eval batch   8        7 warm-up               10000      12 length         512
#    3 rate         1e-4     8 steps                 1144000    13 predictions    80
#    4 precision    fp16     9 checkpoint interval   5000
#    5 XLA          true    10 model                 large
#
# It reads the variables of run_pretraining_lamb.sh, except PRESET. ADAM_DATA names the records, and
# RESULTS_DIR defaults to results/bert_<model>_adam.
set -euo pipefail
source "$(dirname -- "$(readlink -f -- "$0")")/lib/records.sh"

flagfile=$REPO/configs/adam.flags
precision=fp16 xla=true gpus=8 model=large
batch=$(flag_value train_batch_size "$flagfile")
eval_batch=$(flag_value eval_batch_size "$flagfile")
rate=$(flag_value learning_rate "$flagfile")
warmup=$(flag_value num_warmup_steps "$flagfile")
steps=$(flag_value num_train_steps "$flagfile")
checkpoint_steps=$(flag_value save_checkpoints_steps "$flagfile")
accumulation=$(flag_value num_accumulation_steps "$flagfile")
length=$(flag_value max_seq_length "$flagfile")
predictions=$(flag_value max_predictions_per_seq "$flagfile")
read_arguments batch eval_batch rate precision xla gpus warmup steps checkpoint_steps model \
  accumulation length predictions -- "$@"
require_counts gpus length predictions
config=$(model_config "$model")
results=$(results_dir adam "$config")

flags=(
  --flagfile="$flagfile" --bert_config_file="$config" --output_dir="$results" --do_train
  --train_batch_size="$batch" --num_accumulation_steps="$accumulation" --eval_batch_size="$eval_batch"
  --learning_rate="$rate" --num_warmup_steps="$warmup" --num_train_steps="$steps"
  --save_checkpoints_steps="$checkpoint_steps"
  --max_seq_length="$length" --max_predictions_per_seq="$predictions"
)
add_precision_flags "$precision" "$xla"
add_record_flags "$length" "$predictions" ADAM_DATA
launch "$gpus" run_pretraining.py "${flags[@]}" "${further_flags[@]}"
