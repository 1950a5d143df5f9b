#!/usr/bin/env bash
# Submits scripts/run.sub to a private one-node Slurm. Near its time limit the job must save, requeue and
# resume; a stop file must end it for good.
#
# Needs root, iproute2, Debian's slurm-wlm, and scripts/setup.sh --mpi.
set -euo pipefail
source "$(dirname -- "$(readlink -f -- "$0")")/training.sh"
require slurmctld "On Debian: apt-get install slurm-wlm"
require_mpi_build
prepare_job

# The daemons check no credentials, so they get a network that nothing else can reach.
network=bert-$$-slurm
add_namespace "$network"
# `ip netns exec` would hide /sys/fs/cgroup, without which slurmd does not start.
slurm() { nsenter --net="/run/netns/$network" "$@"; }
# getaddrinfo offers IPv4 only where some device other than the loopback has such an address.
ip -n "$network" link add unused type veth peer name unused-peer
ip -n "$network" address add 10.77.0.1/24 dev unused

rm -rf "$work"/{state,spool,job.log}
mkdir "$work"/{state,spool}
export SLURM_CONF=$work/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=check
SlurmctldHost=$(hostname -s)(127.0.0.1)
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
TmpFS=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
SlurmctldLogFile=$work/slurmctld.log
SlurmdLogFile=$work/slurmd.log
NodeName=node NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 CPUs=2 RealMemory=4000
PartitionName=all Nodes=node Default=YES
END
slurm slurmctld
slurm slurmd -N node
is_idle() { [[ $(slurm sinfo --noheader --format=%t) == idle ]]; }
wait_for "the node" is_idle

job=$(
  cd "$REPO"
  PHASE=1 BATCHSIZE=4 NUM_ACCUMULATION_STEPS=2 MODEL=$model STEPS=1000000 \
    slurm sbatch --parsable --ntasks-per-node=2 --gres=none --output="$work/job.log" scripts/run.sub \
    --init_loss_scale=1024 --nouse_xla --save_checkpoints_steps=2
)
job_has() { [[ $(slurm scontrol --oneliner show job "$job") == *" $1 "* ]]; }
job_saves_after() {
  ! job_has JobState=FAILED || fail "The job failed."
  has_saved_after "$1"
}
is_requeued() {
  ! job_has JobState=FAILED || fail "The job failed."
  job_has Restarts=1 && job_has JobState=PENDING
}

wait_for "a checkpoint" job_saves_after 0
expect "Ranks +2 on" "$work/job.log"
# Ten minutes before the limit, Slurm sends the signal that run.sub asks for.
slurm scontrol update JobId="$job" TimeLimit=10
wait_for "the job to requeue itself" is_requeued
step=$(saved_step)
slurm scontrol update JobId="$job" TimeLimit=480 StartTime=now
wait_for "a later checkpoint" job_saves_after "$step"
grep -E "Resum.*model\.ckpt-$step\b" "$work/job.log" || fail "It did not resume from step $step."

touch "$RESULTS_DIR/phase_1/STOP"
wait_for "the job to end" job_has ExitCode=75:0
job_has Restarts=1 || fail "The stop file requeued the job."
