#!/usr/bin/env bash
# Trains on two hosts, which are network namespaces that do not share the output folder. Then it cuts the
# link: the job must end with an error and leave no process, and the same command must resume it.
#
# Needs root, iproute2, and OpenSSH's client and server.
set -euo pipefail
source "$(dirname -- "$(readlink -f -- "$0")")/training.sh"
require /usr/sbin/sshd "On Debian: apt-get install openssh-server"
prepare_job

first=bert-$$-first second=bert-$$-second
add_namespace "$first"
add_namespace "$second"
ip link add wire netns "$first" type veth peer name wire netns "$second"
ip -n "$first" address add 10.77.0.1/24 dev wire
ip -n "$second" address add 10.77.0.2/24 dev wire
ip -n "$first" link set wire up
ip -n "$second" link set wire up

# One throw-away key identifies both the server and the client, and the user's own ~/.ssh is left alone.
rm -f "$work/key"
ssh-keygen -q -t ed25519 -N '' -f "$work/key"
mkdir -p "$work/bin" /run/sshd
{
  echo '#!/bin/sh'
  echo "exec $(print_command "$(command -v ssh)" -F none -i "$work/key" -o UserKnownHostsFile=/dev/null)" '"$@"'
} >"$work/bin/ssh"
chmod +x "$work/bin/ssh"

# The second host has a name of its own, and an empty folder in place of the first one's results.
# shellcheck disable=SC2016
ip netns exec "$second" unshare --uts --mount bash -ec \
  'hostname second; mount -t tmpfs none "$RESULTS_DIR"; exec "$@"' - \
  /usr/sbin/sshd -f /dev/null -h "$work/key" -E "$work/sshd.log" -o PidFile=none -o StrictModes=no \
  -o AuthorizedKeysFile="\"$work/key.pub\"" -o PasswordAuthentication=no

# Starts the job in the background, as `job`, with its output in the file LOG.
start_job() {
  PATH=$work/bin:$PATH HOSTS=10.77.0.1:1,10.77.0.2:1 LAUNCHER_ARGS='--gloo --disable-cache' \
    ip netns exec "$first" "$REPO/scripts/run_pretraining_lamb_phase1.sh" \
    4 4 4 1e-3 1e-3 fp16 false 2 1 1 1000000 5 2 2 "$model" \
    --init_loss_scale=1024 --stall_timeout_secs=90 >"$1" 2>&1 &
  job=$!
}
has_ended() { ! kill -0 "$job" 2>/dev/null; }
job_saves_after() {
  ! has_ended || fail "The job ended early."
  has_saved_after "$1"
}
has_no_rank() {
  local process
  for process in $(ip netns pids "$1"); do
    ! grep -qsa run_pretraining.py "/proc/$process/cmdline" || return 1
  done
}

start_job "$work/first_run.log"
wait_for "a checkpoint" job_saves_after 0
! has_no_rank "$second" || fail "No rank runs on the second host."

ip -n "$second" link set wire down
cut_at=$SECONDS
wait_for "the job to end, with the link cut" has_ended
! wait "$job" || fail "The job exited with status 0."
wait_for "the first host's rank to end" has_no_rank "$first"
wait_for "the second host's rank to end" has_no_rank "$second"
step=$(saved_step)
say "Both hosts were clear $((SECONDS - cut_at)) s after the cut. The last checkpoint is step $step."

ip -n "$second" link set wire up
start_job "$work/second_run.log"
wait_for "a later checkpoint" job_saves_after "$step"
touch "$RESULTS_DIR/phase_1/STOP"
wait "$job" || fail "The resumed job failed."
grep -E "Resum.*model\.ckpt-$step\b" "$work/second_run.log" || fail "It did not resume from step $step."
