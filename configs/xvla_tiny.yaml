# Every part of X-VLA, shrunk until it trains in seconds.
model:
  model_type: xvla
  vision: {depths: [1, 1, 1, 1], widths: [8, 16, 24, 32], heads: [1, 1, 2, 2], window: 6, image_size: 64, drop_path: 0}
  language: {layers: 1, width: 48, heads: 2, mlp: 96, vocab_size: 2048, positions: 128, dropout: 0}
  head: {layers: 2, width: 96, heads: 4, mlp: 128, positions: 256, soft_prompts: 4, time_width: 8, dropout: 0}
  action_mode: auto
  action_horizon: 10
  max_action_dim: 0
  max_state_dim: 0
  scaling: q99
  num_domains: 8
  views: 0
training:
  train_iters: 300
  lr_base: 3e-3
  lr_warmup_iters: 5
  min_lr: 1e-4
  num_workers: 0
