#!/usr/bin/env bash
# Usage: sbatch --nodes=N deploy/slurm/train.sbatch COMMAND...
#
# Runs COMMAND as one replica on each node, and restarts a replica that fails. For several ranks in
# a replica, let COMMAND be `torchrun --standalone --nproc-per-node=R ...`. Slurm ends a job whose
# first node fails, so the lighthouse runs there. Submit from a directory that all nodes share.
#
#SBATCH --job-name=lightship
#SBATCH --no-kill
#SBATCH --exclusive
set -euo pipefail

if (($# == 0)); then
  echo "usage: sbatch --nodes=N train.sbatch COMMAND..." >&2
  exit 2
fi
max_restarts=${MAX_RESTARTS:-10}
drained=75

private=$(mktemp -d "$PWD/.lightship-$SLURM_JOB_ID.XXXXXX")
store=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$private" "$store"' EXIT

export LIGHTSHIP_JOB=$SLURM_JOB_NAME LIGHTSHIP_RUN_ID=$SLURM_JOB_ID
export LIGHTSHIP_TOKEN_FILE=$private/token
od -An -N32 -tx1 /dev/urandom | tr -d ' \n' >"$private/key"
lightship token --job "$LIGHTSHIP_JOB" --token-key-file "$private/key" >"$LIGHTSHIP_TOKEN_FILE"

# Starts the lighthouse at the address $1, and sets `lighthouse` and LIGHTSHIP_ADDRESS.
start_lighthouse() {
  lightship lighthouse --listen "$1" --store "file:$store" --token-key-file "$private/key" \
    --http 127.0.0.1:0 >"$store/address" &
  lighthouse=$!
  until read -r _ _ LIGHTSHIP_ADDRESS <"$store/address"; do
    kill -0 "$lighthouse"
    sleep 0.1
  done
  export LIGHTSHIP_ADDRESS
}

# replica NODE COMMAND...
replica() {
  local restarts=0 status
  while true; do
    status=0
    LIGHTSHIP_REPLICA=$1 srun --nodes=1 --ntasks=1 --nodelist="$1" "${@:2}" || status=$?
    ((status != 0)) || return 0
    ((status == drained || ++restarts <= max_restarts)) || return 1
    echo "restarting the replica on $1, which exited with $status" >&2
    sleep 1
  done
}

: >"$store/address"
start_lighthouse "$SLURMD_NODENAME:0"
# Slurm ends a job by sending SIGTERM to all its processes. The lighthouse then stays for up to 25 s
# while the trainers drain, and the signal from the trap above would cut that short.
trap 'timeout 26 tail --pid="$lighthouse" --sleep-interval=0.1 -f /dev/null || true; exit 143' TERM
replicas=()
for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
  replica "$node" "$@" &
  replicas+=($!)
done

# The job has succeeded if any replica got to the end.
result=1
for pid in "${replicas[@]}"; do
  while kill -0 "$pid" 2>/dev/null; do
    kill -0 "$lighthouse" 2>/dev/null || start_lighthouse "$LIGHTSHIP_ADDRESS"
    sleep 1
  done
  if wait "$pid"; then result=0; fi
done
exit "$result"
