# ACT at its whole size, on smaller frames and batches, so that a CPU can time it.
model:
  model_type: act
  resnet_weights: random
data:
  dummy: {cameras: 2, image_size: [240, 320], state_dim: 6, action_dim: 6, episode_frames: [120, 200]}
training:
  train_iters: 10
  per_device_batch_size: 4
  lr_warmup_iters: 0
  num_workers: 0
