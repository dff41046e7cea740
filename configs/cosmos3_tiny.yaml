# Every part of Cosmos3, shrunk until it trains in seconds. Clips have 5 or 9 frames.
model:
  model_type: cosmos3
  language: {layers: 2, width: 96, heads: 4, key_heads: 2, head_size: 24, mlp: 192, rope_sections: [4, 4, 4]}
  vocab_size: 2048
  vae: {channels: 8, width: 4, decoder_width: 4, blocks: 1}
  max_action_dim: 0
  domains: 4
  domain_id: 0
  train_text_stream: true
  action_horizon: 8
  min_horizon: 4
  max_view_side: 64
  canvases: [[64, 64], [48, 64], [64, 48], [48, 96]]
  caption_dropout: 0
  inference_steps: 8
training:
  train_iters: 300
  lr_base: 3e-3
  lr_warmup_iters: 5
  min_lr: 1e-4
  num_workers: 0
