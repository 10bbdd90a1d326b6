#!/usr/bin/env bash
# Runs `longstraw train` with its arguments on every GPU of the job, and resumes after a failure or a requeue.
#   sbatch --nodes 1 examples/train.slurm examples/qwen3.6-27b-8xh20.yaml --train_data DATA --output_dir RUN
#   sbatch --nodes 4 examples/train.slurm examples/glm-5.2-32xh20.yaml --train_data DATA --output_dir RUN
# RUN must be on a file system that all machines share. Add your partition, account and time limit.
#SBATCH --job-name=longstraw
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu --max-restarts 3 \
  --rdzv-backend c10d --rdzv-endpoint "$first:$((20000 + SLURM_JOB_ID % 10000))" --rdzv-id "$SLURM_JOB_ID" \
  -m longstraw train "$@" --resume true
