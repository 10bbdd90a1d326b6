# Trains on data and a reward function that were prepared for verl, with no change to either.
model_name: HuggingFaceTB/SmolLM2-135M-Instruct
train_data: data/gsm8k/train.parquet
eval_data: data/gsm8k/test.parquet
reward: my_reward.py:compute_score  # leave it out to score by data_source
learning_rate: 2e-4
prompts_per_step: 8
num_generations: 5
max_completion_length: 256
eval_steps: 20
max_eval_samples: 100
