#!/bin/bash
# One agent for each node, which its ranks join. Submit it as: sbatch train.sbatch train.py
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --signal=TERM@60
set -euo pipefail

# A folder that all nodes and Prometheus see, and in it the token that Prometheus has too.
export SHARED=${SHARED:-$HOME/kinestream}
KINESTREAM_TOKEN=$(<"$SHARED/token")
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export KINESTREAM_TOKEN MASTER_ADDR
# A node's one task holds all its ranks, their loaders and the agent, and would get a single core.
# The srun of Slurm 22.05 and 23.02 does not inherit the number above.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-64}

on_each_node() {
  local socket=${TMPDIR:-/tmp}/kinestream-$SLURM_JOB_ID-$SLURM_NODEID.sock status=0
  trap : TERM  # so that the job and the agent can finish before the step ends
  kinestream serve --budget 1 --socket "$socket" --listen "${LISTEN:-0.0.0.0:0}" \
    --targets-dir "$SHARED/targets" --trace-dir "$SHARED/$SLURM_JOB_ID/node$SLURM_NODEID" &
  local agent=$!
  kinestream run --attach "$socket" --join-later -- \
    torchrun --nnodes "$SLURM_NNODES" --node-rank "$SLURM_NODEID" \
    --nproc-per-node "$SLURM_GPUS_ON_NODE" --master-addr "$MASTER_ADDR" "$@" || status=$?
  kill "$agent" && wait "$agent"
  return "$status"
}
srun bash -c "$(declare -f on_each_node)"'; on_each_node "$@"' - "$@"
