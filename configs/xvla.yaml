# X-VLA at its published size. xvla_finetune.yaml has its authors' recipe.
# It fits 1 device of 80 GB.
model:
  model_type: xvla
  tokenizer: facebook/bart-large
  first_free_domain: 19  # the published weights have trained the lower ones
training:
  train_iters: 30000
  per_device_batch_size: 32
  lr_base: 1e-4
  lr_group: {vision: 1e-5, projector: 1e-5, language: 1e-5, soft_prompt_hub: 1e-5}
  lr_warmup_iters: 1000
  min_lr: 2.5e-6
  weight_decay: 0
  loss_spike_threshold: 1000  # positions are weighted by 500, so early losses above 100 are normal
  save_interval: 5000
  dtype: bfloat16
