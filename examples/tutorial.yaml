# The settings of docs/tutorial.md, which also says how to write the data.
model_name: HuggingFaceTB/SmolLM2-135M-Instruct
train_data: runs/needles-1k/train.jsonl
eval_data: runs/needles-1k/eval.jsonl
output_dir: runs/tutorial
reward: contains
max_context_length: 1030
max_completion_length: 6
questions_per_document: 4
num_generations: 16
learning_rate: 2e-4
num_steps: 16
