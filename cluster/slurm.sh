#!/usr/bin/env bash
# From the repository's root, with .venv activated and VPEG_HOME on a shared file system:
#   sbatch cluster/slurm.sh train videos data=DIR
#   sbatch --gpus-per-node=4 cluster/slurm.sh train paper_bair data=DIR
# A job saves a checkpoint before preemption or its time limit. Resubmitting it resumes the run.
#SBATCH --job-name=vpeg
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --signal=B:TERM@120
set -euo pipefail

RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000))
export RAY_ADDRESS=${nodes[0]}:$port

node_pids=()
trap 'kill "${node_pids[@]}" 2>/dev/null; wait' EXIT
start_node() {
  srun --nodes=1 --ntasks=1 --no-kill --nodelist="$1" cluster/start-node "${@:2}" &
  node_pids+=($!)
}
wait_for_nodes() {
  for _ in {1..60}; do
    node_count=$(ray status 2>/dev/null | grep -c '^ 1 node_' || true)
    ((node_count < $1)) || return 0
    sleep 3
  done
  echo "slurm.sh: only $node_count of $1 Ray nodes started before the timeout." >&2
  return 1
}
start_node "${nodes[0]}" --head --port="$port" --include-dashboard=false
wait_for_nodes 1
for node in "${nodes[@]:1}"; do
  start_node "$node" --address="$RAY_ADDRESS"
done
wait_for_nodes "${#nodes[@]}"

# This script runs on the first node. Slurm's SIGTERM is forwarded only to the driver.
vpeg "$@" &
driver_pid=$!
trap 'kill -TERM "$driver_pid"; wait "$driver_pid"' TERM
wait "$driver_pid"
