# DAPO (arXiv 2503.14476), with the numbers of its authors' script for verl. Run it from the repository's root:
#   longstraw train examples/recipes/dapo.yaml --train_data dapo-math-17k.parquet --output_dir RUN
# examples/train-with-servers.slurm runs it on a cluster. It has not been run at this size.
model_name: Qwen/Qwen2.5-32B
lora_rank: 0
shard_weights: true

# 512 prompts are sampled at once, and make 16 updates.
prompts_per_step: 32
steps_per_generation: 16
num_generations: 16
max_context_length: 22528
max_completion_length: 20480

# A right answer gets 1 and a wrong one -1. Advantages ignore a constant, so that is 2 and 0.
reward:
  - math_verify
  - examples/recipes/overlong.py:last_4096_of_20480
reward_weights: [2, 1]
filter_groups: math_verify  # dynamic sampling looks at correctness alone, and not at the length penalty

loss_type: dapo  # every token of the batch has the same weight
epsilon: 0.2
epsilon_high: 0.28
learning_rate: 1e-6
warmup_steps: 160  # the script's 10 are batches
weight_decay: 0.1
