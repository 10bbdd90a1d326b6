# A spreadsheet with columns of its own, of which a tenth of the documents is held out.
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
eval_fraction: 0.1
eval_steps: 25
