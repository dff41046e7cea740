# Every part of Diffusion Policy, shrunk until it trains in seconds.
model:
  model_type: diffusion
  resnet: {depth: 10, width: 8}
  resnet_weights: random
  resnet_norm: group
  image_size: [48, 48]
  crop: [40, 40]
  keypoints: 8
  action_horizon: 8
  widths: [32, 64]
  time_width: 32
  noise: {predicts: actions}  # which is learnt in far fewer steps
  inference_steps: 10
  drop_last_steps: 3
training:
  train_iters: 300
  lr_base: 3e-3
  lr_warmup_iters: 5
  min_lr: 1e-4
  num_workers: 0
