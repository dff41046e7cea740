# Diffusion Policy at LeRobot's size, with its recipe. Each camera's ResNet-18 starts from ImageNet weights.
# It fits 1 device of 24 GB.
model:
  model_type: diffusion
training:
  train_iters: 100000
  per_device_batch_size: 8
  lr_base: 1e-4
  lr_warmup_iters: 500
  min_lr: 0
  adam_beta1: 0.95
  adam_beta2: 0.999
  weight_decay: 1e-6
  clip_grad: 10
  save_interval: 20000
