# Two million tokens on four machines of 8 H20s. docs/guides/ranks.md has the predictions; this has not run on a GPU.
#   longstraw plan examples/glm-5.2-32xh20.yaml --device H20
#   sbatch --nodes 4 examples/train.slurm examples/glm-5.2-32xh20.yaml --train_data DATA --output_dir RUN
model_name: GLM-5.2
max_context_length: 2097152
num_gpus: 32
expert_parallel: true
num_generations: 8
num_steps: 100
