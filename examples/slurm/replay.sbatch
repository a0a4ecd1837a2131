#!/usr/bin/env bash
# Starts Ray on the nodes of a Slurm job, and runs one rayreplay command on them. From a shell that has
# rayreplay's environment and ROCm's variables (see docs/cloud.md):
#
#   sbatch --nodes=4 examples/slurm/replay.sbatch run trace.parquet --out results/run1
#
#SBATCH --job-name=rayreplay
#SBATCH --exclusive
#SBATCH --gpus-per-node=8
#SBATCH --mem=0
#SBATCH --time=00:30:00
set -euo pipefail

mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=${RAY_PORT:-6379}
address=${hosts[0]}:$port

# srun passes these on to every node. The token keeps the cluster's other users out of this Ray.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0

# Slurm sets masks that Ray refuses or ignores on AMD GPUs. The job has whole nodes, so it needs none.
unmasked=(env -u ROCR_VISIBLE_DEVICES -u HIP_VISIBLE_DEVICES -u CUDA_VISIBLE_DEVICES)

steps=()
trap 'kill "${steps[@]}" 2>/dev/null || true; wait' EXIT

start_ray() {
  local host=$1
  shift
  srun --nodes=1 --ntasks=1 --nodelist="$host" --cpu-bind=none "${unmasked[@]}" ray start --block "$@" &
  steps+=($!)
}

# Wait until Ray has so many nodes. A replay that began earlier could pack its ranks onto fewer.
wait_for_nodes() {
  timeout 300 "${unmasked[@]}" python - "$address" "$1" <<'PYTHON' || { echo "Ray did not start on $1 nodes" >&2; exit 3; }
import sys, time, ray

while not ray.is_initialized():
    try:
        ray.init(sys.argv[1], logging_level="ERROR")
    except (ConnectionError, RuntimeError):  # the head is still starting
        time.sleep(1)
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
    time.sleep(1)
PYTHON
}

start_ray "${hosts[0]}" --head --port="$port" --include-dashboard=false
wait_for_nodes 1
for host in "${hosts[@]:1}"; do
  start_ray "$host" --address="$address"
done
wait_for_nodes "${#hosts[@]}"

RAY_ADDRESS=$address "${unmasked[@]}" rayreplay "$@"
