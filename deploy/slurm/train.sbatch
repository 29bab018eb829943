#!/usr/bin/env bash
# Usage: sbatch --nodes=N deploy/slurm/train.sbatch COMMAND...
#
# Trains with COMMAND on every node. At a time limit or a preemption the trainers drain, and the job
# is requeued. Submit from a directory that all nodes share. docs/slurm.md has the details.
#
#   RANKS_PER_REPLICA    The processes of one replica. By default, one on each of its nodes.
#   NODES_PER_REPLICA    1 by default.
#   MAX_RESTARTS         How often in a row a replica may restart with no committed step. 10.
#   LIGHTSHIP_ADVERTISE  The interface or subnet that carries gradients, such as ib0.
#   LIGHTHOUSE_STORE     The lighthouses' --store. By default, a folder in this directory.
#
# This script dies with the first node while Slurm lets the rest go on. So it only starts a copy of
# itself on each node, and three of those, the keepers, run the lighthouses and end the job.
#
#SBATCH --job-name=lightship
#SBATCH --exclusive
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --signal=TERM@120
#SBATCH --open-mode=append
set -euo pipefail
shopt -s nullglob

span=${NODES_PER_REPLICA:-1}
if (($# == 0)) || [[ ! $span =~ ^[1-9][0-9]*$ ]] || ((SLURM_JOB_NUM_NODES % span)); then
  echo "usage: sbatch --nodes=N train.sbatch COMMAND..., where NODES_PER_REPLICA divides N" >&2
  exit 2
fi
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
mapfile -t keepers < <(printf '%s\n' "${nodes[0]}" "${nodes[${#nodes[@]} / 2]}" "${nodes[-1]}" | uniq)
# For one task of an array, SLURM_JOB_ID can stand for the whole array.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}

# Prints how each node's agent has ended so far, as in " NODE=finished NODE=drained NODE=failed". A node
# whose trainer failed after the last step, so that the model may not be saved, is "spoiled".
ends() {
  local files=("$shared"/ends/*)
  printf ' %s' "${files[@]##*/}"
}

batch() {
  local output
  output=$(readlink "/proc/$$/fd/1")
  [[ -f $output ]] || output=$PWD/slurm-$job.out
  # Slurm signals the nodes itself, and this script must stay until they have saved.
  trap : TERM
  rm -rf ".lightship-$SLURM_JOB_ID".*
  shared=$(mktemp -d "$PWD/.lightship-$SLURM_JOB_ID.XXXXXX")
  trap 'rm -rf "$shared"' EXIT
  mkdir "$shared/ends"
  cp "$0" "$shared/script"

  unset LIGHTSHIP_REPLICA LIGHTSHIP_TOKEN
  export LIGHTSHIP_JOB=$SLURM_JOB_NAME LIGHTSHIP_RUN_ID=$SLURM_JOB_ID
  export LIGHTSHIP_TOKEN_FILE=$shared/token
  od -An -N32 -tx1 /dev/urandom | tr -d ' \n' >"$shared/key"
  lightship token --job "$LIGHTSHIP_JOB" --token-key-file "$shared/key" >"$LIGHTSHIP_TOKEN_FILE"

  echo "Starting on $SLURM_JOB_NODELIST. Each node writes to $output.NODE"
  srun --nodes="${#nodes[@]}" --ntasks="${#nodes[@]}" --ntasks-per-node=1 --export=ALL --mpi=none \
    --no-kill --kill-on-bad-exit=0 --wait=0 --input=none \
    bash "$shared/script" --on-node "$shared" "$output" "$@" || true
  case $(ends) in
    *=spoiled*) exit 3 ;;
    *=finished*) exit 0 ;;
    *=drained*) [[ -d $shared/give-up ]] || exit 75 ;&
    *) exit 1 ;;
  esac
}

node() {
  local status=0 how=failed agent
  if [[ " ${keepers[*]} " == *" $SLURMD_NODENAME "* ]]; then keep & fi
  run_agent "$@" &
  agent=$!
  # Some clusters signal only this process, and others all. A signal also cuts a wait short.
  trap 'kill "$agent" 2>/dev/null || true' TERM
  while kill -0 "$agent" 2>/dev/null; do wait "$agent" || true; done
  trap '' TERM
  wait "$agent" || status=$?
  case $status in
    0) how=finished ;;
    3) how=spoiled ;;
    75 | 143) how=drained ;;
  esac
  touch "$shared/ends/$SLURMD_NODENAME=$how"
  wait
  exit "$status"
}

run_agent() {
  local addresses
  for _ in {1..300}; do
    mapfile -t addresses < <(awk 'FNR == 1 { print $3 }' /dev/null "$shared"/lighthouse.*)
    ((${#addresses[@]} < ${#keepers[@]})) || break
    sleep 0.2
  done
  exec lightship run --address "$(IFS=, && echo "${addresses[*]}")" --nodes-per-replica "$span" \
    --ranks-per-replica "${RANKS_PER_REPLICA:-$span}" --max-restarts "${MAX_RESTARTS:-10}" -- "$@"
}

# Prints the address from which this node reaches another. Its own name may well mean 127.0.1.1.
own_address() {
  local peer=${nodes[0]}
  [[ $peer != "$SLURMD_NODENAME" ]] || peer=${nodes[-1]}
  peer=$(sinfo --noheader --Node --nodes="$peer" --format=%o | sed -n 1p)
  peer=$(getent ahosts "$peer" | awk 'NR == 1 { print $1 }')
  PATH=$PATH:/usr/sbin:/sbin ip route get "$peer" | sed -n 's/.* src \([^ ]*\).*/\1/p' | sed '/:/s/.*/[&]/'
}

# Keeps a lighthouse running on one port, and reviews the job every 30 s and when a node has ended.
keep() {
  local listen said=$shared/lighthouse.$SLURMD_NODENAME lighthouse='' seen='' due=0
  trap '' TERM
  listen=$(own_address):0
  while [[ -e $shared/script ]]; do
    if ! kill -0 "$lighthouse" 2>/dev/null; then
      [[ ! -s $said ]] || read -r _ _ listen <"$said"
      lightship lighthouse --listen "$listen" --store "${LIGHTHOUSE_STORE:-file:$shared/store}" \
        --token-key-file "$shared/key" --http 127.0.0.1:0 >>"$said" &
      lighthouse=$!
    fi
    if [[ $(ends) != "$seen" ]] || ((SECONDS >= due)); then
      seen=$(ends) due=$((SECONDS + 30))
      review "$seen" || break
    fi
    sleep 1
  done
  { kill -KILL "$lighthouse" && wait; } 2>/dev/null || true
  [[ -e $shared/script ]] || rm -rf "$shared"
}

# review ENDS: requeues or stops the job if it is time to, and returns whether any node is still at work.
review() {
  local state left first list alive index working='' why='' broken=() lost=() over=''
  read -r state left first list < <(squeue -h --jobs="$job" --format='%T %L %B %N') || return 0
  alive=" $(scontrol show hostnames "$list" | tr '\n' ' ')"
  for index in "${!nodes[@]}"; do
    if [[ $alive != *" ${nodes[index]} "* ]]; then
      broken[index / span]=yes lost[index / span]=yes
    elif [[ "$1 " == *" ${nodes[index]}=failed "* ]]; then
      lost[index / span]=yes
    elif [[ $1 != *" ${nodes[index]}="* ]]; then
      working=yes
    fi
  done

  local spare=$((${#nodes[@]} / span - ${LIGHTSHIP_MIN_REPLICAS:-1}))
  [[ $1 != *=finished* && $1 != *=spoiled* && ! -d $shared/give-up ]] || over=yes
  if [[ ! $working && $1 == *=drained* ]]; then
    why="the trainers have drained"
  elif [[ $left == 0:[0-3]? ]]; then
    why="less than 40 s are left"
  elif ((${#broken[@]} && ${#lost[@]} > spare)); then
    why="too few replicas have all their nodes"
  elif ((${#lost[@]} && ${#lost[@]} > spare)) && [[ $working && ! $over ]] &&
    mkdir "$shared/give-up" 2>/dev/null; then
    echo "Stopping the job, since too few replicas have restarts left"
    scancel --signal=TERM "$job"
  fi
  # A job that is not running has been cancelled or requeued already.
  if [[ $state == RUNNING && $why && ! $over ]] && mkdir "$shared/requeue" 2>/dev/null; then
    echo "Requeueing the job, since $why"
    scontrol requeue "$job" || scancel "$job"
  fi
  # Without the batch script, one keeper ends the job, and the others see that and clear up.
  if [[ ! $working && $alive != *" $first "* ]] && rm "$shared/script" 2>/dev/null; then
    if [[ $state == RUNNING && ! -d $shared/requeue ]]; then
      echo "Cancelling the job, since $first is not there to end it:$1"
      scancel "$job"
    fi
  fi
  [[ $working ]]
}

if [[ $1 == --on-node ]]; then
  shared=$2
  # Output that went through srun would block once the first node had died.
  exec >>"$3.$SLURMD_NODENAME" 2>&1
  node "${@:4}"
else
  batch "$@"
fi
