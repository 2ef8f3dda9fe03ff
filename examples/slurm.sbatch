#!/bin/bash
# sbatch --ntasks=8 examples/slurm.sbatch train.py ARGS
#
# A failed node does not end the job:
#SBATCH --no-kill
# The tasks retire at a safe point, a minute before the time limit:
#SBATCH --signal=TERM@60
set -euo pipefail

GROUPCOMM_SECRET=$(groupcomm secret)
export GROUPCOMM_SECRET GROUPCOMM_PREEMPTION_CODE=0

folder=$(mktemp -d)
groupcomm driver --bind '*:0' --address-file "$folder/address" &
driver=$!
trap 'kill $driver; rm -r "$folder"' EXIT
until [ -s "$folder/address" ]; do
    kill -0 $driver
    sleep 0.2
done
GROUPCOMM_DRIVER=$(<"$folder/address")
export GROUPCOMM_DRIVER

# Each of these flags keeps Slurm from ending the survivors of a lost task or node.
srun --kill-on-bad-exit=0 --no-kill --wait=0 python "$@"
