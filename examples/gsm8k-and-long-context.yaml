# Scores GSM8K and a long-context set in one table, each with its layout's default reward.
# `make demo` writes the second set.
#   longstraw eval RUN_OR_MODEL examples/gsm8k-and-long-context.yaml
eval_data:
  - openai/gsm8k:main@test
  - runs/needles/eval.jsonl
reward: usual
max_completion_length: 256
max_eval_samples: 100
