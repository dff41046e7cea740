# X-VLA in its published proportions at a size that a CPU can time, on LIBERO-shaped dummy data.
model:
  model_type: xvla
  vision: {widths: [64, 128, 256, 512], heads: [2, 4, 8, 16], drop_path: 0}
  language: {layers: 6, width: 256, heads: 4, mlp: 1024, vocab_size: 8192, positions: 128, dropout: 0}
  head: {layers: 12, width: 256, heads: 4, mlp: 1024, dropout: 0}
  action_mode: auto
data:
  dummy: {cameras: 2, image_size: [224, 224], state_dim: 8, action_dim: 7, words: [8, 20], episode_frames: [60, 120]}
training:
  train_iters: 10
  per_device_batch_size: 2
  lr_base: 1e-4
  lr_warmup_iters: 0
  num_workers: 0
