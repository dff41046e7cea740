# Every part of LingBot-VA, shrunk until it trains in seconds. Its clips have 2 to 5 latent frames.
model:
  model_type: lingbot_va
  dit: {layers: 2, width: 96, heads: 4, head_size: 24, mlp: 192, in_channels: 8, out_channels: 8, text_width: 32, time_width: 32}
  vae: {channels: 8, width: 4, decoder_width: 4, blocks: 1}
  text: {layers: 1, width: 32, heads: 2, head_size: 16, mlp: 64, vocab_size: 2048}
  max_text_tokens: 64
  image_size: [64, 64]
  action_dim: 0
  clip_frames: [2, 5]
  action_shift: 1.0
  video_steps: 4
  action_steps: 5
training:
  train_iters: 300
  lr_base: 3e-3
  lr_warmup_iters: 5
  min_lr: 1e-4
  num_workers: 0
