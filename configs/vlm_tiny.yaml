# Every part of SmolVLM2, shrunk until it trains in seconds. Pack for it with `--model-path builtin`.
model:
  model_type: vlm
  vision: {layers: 2, width: 32, heads: 2, mlp: 64, patch: 8, image_size: 32}
  pixel_shuffle: 2
  language: {layers: 2, width: 64, heads: 4, key_heads: 2, head_size: 16, mlp: 128}
  vocab_size: 512
training:
  train_iters: 300
  lr_base: 3e-3
  lr_warmup_iters: 5
  min_lr: 1e-4
  num_workers: 0
