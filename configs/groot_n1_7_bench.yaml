# GR00T N1.7 in its published proportions at a size that a CPU can time, on LIBERO-shaped dummy data.
model:
  model_type: groot_n1_7
  vision: {layers: 12, width: 256, heads: 4, mlp: 1024, deepstack: [2, 5, 8]}
  language: {layers: 8, width: 512, heads: 4, key_heads: 2, mlp: 1536}
  head: {layers: 16, heads: 8, hidden: 256, context_layers: 2, context_heads: 8}
  vocab_size: 8192
  embodiment: {horizon: 16}
data:
  dummy: {cameras: 2, image_size: [256, 256], state_dim: 8, action_dim: 7, words: [6, 18], episode_frames: [60, 120]}
training:
  train_iters: 10
  per_device_batch_size: 2
  lr_warmup_iters: 0
  num_workers: 0
