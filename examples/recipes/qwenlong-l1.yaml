# The RL stage of QwenLong-L1 (arXiv 2505.17667), with the numbers of its authors' script. From the repository's root:
#   longstraw train examples/recipes/qwenlong-l1.yaml --train_data docqa.parquet --judge_base_url URL --output_dir RUN
# docs/guides/recipes.md says how to bring hard rows back in a later phase. It has not been run at this size.
model_name: deepseek-ai/DeepSeek-R1-Distill-Qwen-32B
lora_rank: 0
shard_weights: true

# 128 prompts are sampled at once, and make 4 updates.
prompts_per_step: 32
steps_per_generation: 4
num_generations: 8
temperature: 0.7
top_p: 0.95

# Prompts have up to 20K tokens at first, and then up to 60K. The lengths of the two phases are ours.
length_schedule: {0: 20000, 400: 60000}
num_steps: 800
max_context_length: 70000
max_completion_length: 10000
overlong: skip

# An answer is right if either the rule or the judge says so.
reward:
  - exact_match
  - judge
  - examples/recipes/overlong.py:last_1000_of_10000
best_of_rewards: [exact_match, judge]
filter_groups: best_of

learning_rate: 2e-6
