# FastWAM at its published size, with its authors' recipe. Start from FastWAM's weights with
# --pretrained-checkpoint lerobot/fastwam_base, or from plain Wan with Wan-AI/Wan2.2-TI2V-5B.
# It fits 8 devices of 80 GB.
model:
  model_type: fastwam
  tokenizer: google/umt5-xxl
  vae_weights: Wan-AI/Wan2.2-TI2V-5B/Wan2.2_VAE.pth
  text_weights: Wan-AI/Wan2.2-TI2V-5B/models_t5_umt5-xxl-enc-bf16.pth
training:
  train_iters: 20000
  per_device_batch_size: 16
  lr_base: 1e-4
  lr_warmup_iters: 1000
  min_lr: 1e-6
  save_interval: 2000
  dtype: bfloat16
  sharding_stage: 2
