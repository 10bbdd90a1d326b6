# minimind.yaml with 4 experts in each layer, of which a token takes 2, and their balancing loss.
#   longstraw train examples/minimind-moe.yaml --train_data TEXT
objective: pretrain
init: random
config_overrides:
  model_type: qwen3_moe
  hidden_size: 512
  num_hidden_layers: 8
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 16
  vocab_size: 6400
  tie_word_embeddings: true
  max_position_embeddings: 8192
  rope_theta: 1000000.0
  num_experts: 4
  num_experts_per_tok: 2
  moe_intermediate_size: 1408
  norm_topk_prob: true
balancing_weight: 0.01
max_context_length: 512
batch_size: 128
gradient_accumulation_steps: 8
num_train_epochs: 3
learning_rate: 2e-4
lr_scheduler_type: cosine
min_learning_rate: 2e-5
eval_fraction: 0.01
eval_epochs: 1
