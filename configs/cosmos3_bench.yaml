# Cosmos3 in its published proportions at a size that a CPU can time, on DROID-shaped dummy data.
model:
  model_type: cosmos3
  language: {layers: 6, width: 512, heads: 8, key_heads: 2, head_size: 64, mlp: 1536, rope_sections: [12, 10, 10]}
  vocab_size: 8192
  vae: {width: 8, decoder_width: 8}
  canvases: [[192, 224]]
  min_horizon: 16
data:
  dummy: {cameras: 3, image_size: [120, 208], state_dim: 8, action_dim: 8, words: [8, 20], episode_frames: [60, 120]}
training:
  train_iters: 10
  per_device_batch_size: 2
  lr_warmup_iters: 0
  num_workers: 0
