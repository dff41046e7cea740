# π0.5 in its published proportions at a size that a CPU can time, on LIBERO-shaped dummy data.
model:
  model_type: pi05
  vision: {layers: 9, width: 216, heads: 3, mlp: 808}
  language: {layers: 6, width: 384, heads: 8, key_heads: 1, head_size: 48, mlp: 3072}
  expert_width: 192
  expert_mlp: 768
  vocab_size: 8192
data:
  dummy: {cameras: 2, image_size: [224, 224], state_dim: 8, action_dim: 7, words: [28, 39], episode_frames: [60, 120]}
training:
  train_iters: 10
  per_device_batch_size: 2
  lr_warmup_iters: 0
  num_workers: 0
