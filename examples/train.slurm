#!/usr/bin/env bash
# Runs `longstraw train` with its arguments on every GPU of the job, and resumes after a failure or a requeue.
#   sbatch --nodes 1 examples/train.slurm examples/qwen3.6-27b-8xh20.yaml --train_data DATA --output_dir RUN
#   sbatch --nodes 4 examples/train.slurm examples/glm-5.2-32xh20.yaml --train_data DATA --output_dir RUN
# RUN must be on a file system that all machines share. Add your partition, account and time limit.
# Ten minutes before that limit, the run takes a snapshot of its step and stops, and the job queues itself again.
#SBATCH --job-name=longstraw
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --signal=B:USR1@600
#SBATCH --open-mode=append
set -euo pipefail

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540  # or torchrun would kill the ranks 30 s after it has passed the signal on
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu --max-restarts 3 \
  --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
  --rdzv-backend c10d --rdzv-endpoint "$first:$((20000 + SLURM_JOB_ID % 10000))" --rdzv-id "$SLURM_JOB_ID" \
  -m longstraw train "$@" --resume true &
training=$!

# The signal ends the first wait, and not the training.
is_out_of_time=false
trap 'is_out_of_time=true; kill -USR1 "$training"' USR1
status=0
wait "$training" || status=$?
if $is_out_of_time; then
  status=0
  wait "$training" || status=$?
  if ((status)); then
    scontrol requeue "$SLURM_JOB_ID"
    exit
  fi
fi
exit "$status"
