# Every part of DreamZero's 14B form, shrunk until it trains in seconds. The frozen encoders are pseudo-random.
model:
  model_type: dreamzero
  dit: {layers: 2, width: 64, heads: 2, head_size: 32, mlp: 128, in_channels: 12, out_channels: 4,
        text_width: 32, time_width: 32, image_width: 24}
  vae: {channels: 4, width: 4, decoder_width: 4, blocks: 1}
  text: {layers: 1, width: 32, heads: 2, head_size: 16, mlp: 64, vocab_size: 2048}
  clip: {layers: 2, width: 24, heads: 2, mlp: 48, patch: 14, image_size: 28}
  max_text_tokens: 64
  hidden_width: 128
  view_size: [16, 32]
  block_frames: 1
  action_horizon: 8
  max_blocks: 2
  max_action_dim: 0
  max_state_dim: 0
  inference_steps: 4
training:
  train_iters: 300
  lr_base: 3e-3
  lr_warmup_iters: 5
  min_lr: 1e-4
  num_workers: 0
