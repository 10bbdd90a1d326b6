# Two million tokens on one machine of 8 H20s. docs/guides/ranks.md has the predictions; this has not run on a GPU.
#   longstraw plan examples/qwen3.6-27b-8xh20.yaml --device H20
#   longstraw train examples/qwen3.6-27b-8xh20.yaml --train_data DATA --output_dir RUN --resume
model_name: Qwen3.6-27B
max_context_length: 2097152
num_gpus: 8
num_generations: 8
num_steps: 100
