# GR00T N1.7 at its published size. Start from its weights with --pretrained-checkpoint nvidia/GR00T-N1.7-3B.
# It fits 1 device of 80 GB.
model:
  model_type: groot_n1_7
  tokenizer: nvidia/Cosmos-Reason2-2B
  embodiment: {horizon: 16}
training:
  train_iters: 10000
  per_device_batch_size: 64
  lr_base: 1.0e-4
  lr_decay_style: cosine
  lr_warmup_iters: 500
  adam_beta2: 0.999
  weight_decay: 1.0e-5
  save_interval: 1000
  dtype: bfloat16
  weight_decay_grouping: bias_norm
