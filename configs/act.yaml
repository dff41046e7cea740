# ACT at LeRobot's size, with its recipe. The ResNet-18 starts from ImageNet weights.
# It fits 1 device of 24 GB.
model:
  model_type: act
training:
  train_iters: 100000
  per_device_batch_size: 8
  lr_base: 1e-5
  lr_decay_style: constant
  lr_warmup_iters: 0
  adam_beta2: 0.999
  weight_decay: 1e-4
  clip_grad: 10
  save_interval: 20000
