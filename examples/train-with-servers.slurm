#!/usr/bin/env bash
# Runs a vLLM server on each of the job's last SERVERS machines, and `longstraw train` on all others.
#   MODEL=Qwen/Qwen2.5-32B SERVERS=2 sbatch --nodes 4 examples/train-with-servers.slurm \
#       examples/recipes/dapo.yaml --train_data DATA --output_dir RUN --max_staleness 16
# RUN must be on a file system that all machines share. Add your partition, account and time limit.
# Unlike train.slurm, it does not queue itself again at that limit.
# vLLM's key guards only its /v1 routes, so keep the job on a network that you trust.
#SBATCH --job-name=longstraw
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

: "${MODEL:?Set MODEL to the model_name of the run}" "${SERVERS:=1}" "${MAX_LORA_RANK:=16}"
mapfile -t machines < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
trainers=("${machines[@]:0:${#machines[@]}-SERVERS}")
port=$((10000 + SLURM_JOB_ID % 10000))

VLLM_API_KEY=$(openssl rand -hex 24)
export VLLM_API_KEY VLLM_ALLOW_RUNTIME_LORA_UPDATING=1
export VLLM_SERVER_DEV_MODE=1  # to reload all weights; leave it out for LoRA

serve() {  # a server that dies is started again, and the trainer then gives it the weights
  while true; do
    srun --nodes 1 --ntasks 1 --nodelist "$1" vllm serve "$MODEL" --port "$port" --tensor-parallel-size 8 \
      --enable-lora --max-lora-rank "$MAX_LORA_RANK" --max-loras 4 || sleep 10
  done
}
urls=()
loops=()
for machine in "${machines[@]:${#trainers[@]}}"; do
  serve "$machine" &
  loops+=($!)
  urls+=("http://$machine:$port")
done
trap 'kill "${loops[@]}"' EXIT

srun --nodes "${#trainers[@]}" --ntasks "${#trainers[@]}" --nodelist "$(IFS=,; echo "${trainers[*]}")" \
  torchrun --nnodes "${#trainers[@]}" --nproc-per-node gpu --max-restarts 3 \
  --rdzv-backend c10d --rdzv-endpoint "${trainers[0]}:$((port + 10000))" --rdzv-id "$SLURM_JOB_ID" \
  -m longstraw train "$@" --model_name "$MODEL" --resume true \
  --vllm_server_base_url "${urls[@]}" --vllm_server_timeout 1800
