# Diffusion Policy at a size that a CPU can time: PushT's images and horizon, the whole ResNet-18 and a narrower U-Net.
model:
  model_type: diffusion
  resnet_weights: random
  crop: [84, 84]
  action_horizon: 16
  widths: [128, 256, 512]
data:
  dummy: {cameras: 1, image_size: [96, 96], state_dim: 2, action_dim: 2, episode_frames: [60, 120]}
training:
  train_iters: 10
  per_device_batch_size: 32
  lr_warmup_iters: 0
  num_workers: 0
