# π0 at its published size. Start from its weights with --pretrained-checkpoint lerobot/pi0_base.
# It fits 8 devices of 80 GB.
model:
  model_type: pi0
  tokenizer: google/paligemma-3b-pt-224
data:
  augmentation: {preset: openpi}
training:
  train_iters: 30000
  per_device_batch_size: 12
  lr_base: 2.5e-5
  lr_warmup_iters: 1000
  min_lr: 2.5e-6
  save_interval: 5000
  dtype: bfloat16
  sharding_stage: 2
