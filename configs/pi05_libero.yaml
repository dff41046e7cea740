# openpi's `pi05_libero` recipe. docs/models/pi05.md says where it differs.
# It fits 8 devices of 80 GB.
base: pi05
model:
  action_horizon: 10
  state_in_prompt: false
  prompt_format: openpi
  resize_method: bilinear_8bit
  relative_action_dims: []
training:
  global_batch_size: 256
  lr_base: 5e-5
  lr_warmup_iters: 10000
  lr_decay_style: constant_with_warmup
  weight_decay: 1e-10
  ema_decay: 0.999
