# Distils SmolLM2-360M into the 135M, on questions about documents. Give it --train_data.
objective: distill
model_name: HuggingFaceTB/SmolLM2-135M-Instruct
teacher_model_name: HuggingFaceTB/SmolLM2-360M-Instruct
questions_per_document: 6 # both models read the document once for all of them
max_completion_length: 16
learning_rate: 3.0e-4
num_steps: 12
eval_fraction: 0.1
max_eval_samples: 48
