#!/bin/bash
# [JOB=job.toml] sbatch --ntasks=8 examples/slurm.sbatch train.py ARGS
# To watch job 42:
#   groupcomm status --secret-file groupcomm-42/secret --driver "$(cat groupcomm-42/address)"
#
# A failed node does not end the job:
#SBATCH --no-kill
# The tasks retire at a safe point, one to two minutes before the time limit:
#SBATCH --signal=TERM@60
set -euo pipefail

folder=$PWD/groupcomm-$SLURM_JOB_ID
rm -rf "$folder"  # from before a requeue
groupcomm secret "$folder/secret"
GROUPCOMM_SECRET=$(<"$folder/secret")
export GROUPCOMM_SECRET
export GROUPCOMM_PREEMPTION_CODE=143  # with 0, a job that ran out of time would count as complete

# The first three nodes each run a driver, so that none of them is special.
mapfile -t nodes < <(scontrol show hostnames | head -3)
port=$((20000 + SLURM_JOB_ID % 10000))
printf "%s:$port," "${nodes[@]}" >"$folder/address"
GROUPCOMM_DRIVER=$(<"$folder/address")
export GROUPCOMM_DRIVER

# On scancel or a requeue, Slurm sends SIGTERM to every process of the job. The tasks need a
# driver in order to retire, so the drivers ignore the signal, and this script waits for the tasks.
srun --overlap --nodes=${#nodes[@]} --ntasks=${#nodes[@]} --ntasks-per-node=1 \
    --nodelist="$(IFS=,; echo "${nodes[*]}")" --kill-on-bad-exit=0 --no-kill --wait=0 \
    bash -c 'trap "" TERM; "$@" & trap "disown; kill -KILL $!; exit 0" USR1; wait $!' - \
    groupcomm driver --bind "*:$port" ${JOB:+--job "$JOB"} &
drivers=$!
trap : TERM
trap 'rm -r "$folder"; kill -USR1 $drivers && wait $drivers' EXIT  # srun passes USR1 on
until groupcomm status &>/dev/null; do
    kill -0 $drivers
done

# Each of these flags keeps Slurm from ending the survivors of a lost task or node.
srun --kill-on-bad-exit=0 --no-kill --wait=0 python "$@"
