# Every part of ACT, shrunk until it trains in seconds.
model:
  model_type: act
  resnet: {depth: 10, width: 8}
  resnet_weights: random
  image_size: [64, 64]
  action_horizon: 10
  token_width: 64
  heads: 4
  mlp: 128
  encoder_layers: 2
  vae_layers: 1
  latent_dim: 8
training:
  train_iters: 300
  lr_base: 1e-3
  lr_warmup_iters: 5
  min_lr: 1e-4
  num_workers: 0
