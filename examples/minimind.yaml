# Pretrains a model of MiniMind's size, 26M weights, from random weights. The tokenizer is trained on the same text.
#   longstraw train examples/minimind.yaml --train_data TEXT
objective: pretrain
init: random
config_overrides:
  model_type: llama
  hidden_size: 512
  num_hidden_layers: 8
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 16
  vocab_size: 6400
  tie_word_embeddings: true
  max_position_embeddings: 8192
  rope_theta: 1000000.0
  intermediate_size: 1408
max_context_length: 512
batch_size: 128
gradient_accumulation_steps: 8
num_train_epochs: 3
learning_rate: 2e-4
lr_scheduler_type: cosine
min_learning_rate: 2e-5
eval_fraction: 0.01
eval_epochs: 1
