# Trains on a spreadsheet with its own column names, and holds out a tenth of its rows as whole documents.
model_name: HuggingFaceTB/SmolLM2-135M-Instruct
train_data: contracts.csv
context_column: Contract
answer_column: Expected
prompt_template: |-
  {context}

  Quote the clause on {Topic}.
reward: [f1, format]
reward_weights: [1, 0.2]
format_pattern: '\s*".+"\s*'
learning_rate: 2e-4
eval_fraction: 0.1
eval_steps: 25
