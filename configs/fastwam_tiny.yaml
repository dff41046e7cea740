# Every part of FastWAM, shrunk until it trains in seconds.
model:
  model_type: fastwam
  video: {layers: 2, width: 64, heads: 4, head_size: 16, mlp: 128, in_channels: 8, out_channels: 8, text_width: 32,
          time_width: 32}
  expert_width: 96
  expert_mlp: 128
  vae: {channels: 8, width: 4, decoder_width: 4, blocks: 1}
  text: {layers: 1, width: 32, heads: 2, head_size: 16, mlp: 64, vocab_size: 2048}
  text_tokens: 64
  view_size: [64, 64]
  video_frames: 5
  frame_interval: 2
  action_horizon: 8
training:
  train_iters: 300
  lr_base: 3e-3
  lr_warmup_iters: 5
  min_lr: 1e-4
  num_workers: 0
