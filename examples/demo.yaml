# `make demo` writes the data with `longstraw needles runs/needles` and then trains with these settings.
model_name: HuggingFaceTB/SmolLM2-135M-Instruct
train_data: runs/needles/train.jsonl
eval_data: runs/needles/eval.jsonl
reward: contains
num_steps: 40
learning_rate: 2e-4
max_completion_length: 6  # room for one code and no more, so listing them all cannot score
