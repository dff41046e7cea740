# Every part of π0, shrunk until it trains in seconds.
model:
  model_type: pi0
  vision: {layers: 2, width: 48, heads: 2, mlp: 96, patch: 14, image_size: 56}
  language: {layers: 2, width: 64, heads: 4, key_heads: 1, head_size: 16, mlp: 128}
  expert_width: 96
  expert_mlp: 128
  vocab_size: 2048
  action_horizon: 10
  max_state_dim: 0
  max_action_dim: 0
training:
  train_iters: 300
  lr_base: 3e-3
  lr_warmup_iters: 5
  min_lr: 1e-4
  num_workers: 0
