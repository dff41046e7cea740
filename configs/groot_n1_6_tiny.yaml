# Every part of GR00T N1.6, shrunk until it trains in seconds. The backbone has no pretrained weights, so it trains too.
model:
  model_type: groot_n1_6
  vision: {layers: 2, width: 32, heads: 2, mlp: 64, patch: 8, image_size: 32}
  language: {layers: 2, width: 48, heads: 4, key_heads: 2, head_size: 12, mlp: 96}
  head: {layers: 4, heads: 4, head_size: 24, hidden: 192, slots: 4, positions: 64, dropout: 0}
  image_edge: 48
  image_markers: [2, 3]
  tune_top_llm_layers: 1
  vocab_size: 2048
  action_horizon: 16
  max_state_dim: 0
  max_action_dim: 0
  tune_visual: true
  tune_llm: true
training:
  train_iters: 300
  lr_base: 2e-3
  lr_warmup_iters: 5
  min_lr: 1e-4
  num_workers: 0
