model:
  model_type: fastwam
  video: {layers: 1, width: 8, heads: 1, head_size: 8, mlp: 8, in_channels: 2, out_channels: 2,
          text_width: 4, time_width: 4}
  expert_width: 8
  expert_mlp: 8
  vae: {channels: 2, width: 2, decoder_width: 2, blocks: 1}
  text: {layers: 1, width: 4, heads: 1, head_size: 4, mlp: 4, vocab_size: 512}
  view_size: [32, 32]
  video_frames: 5
  action_horizon: 4
  inference_steps: 2
data:
  feature_cache: features
  dummy: {cameras: 1, image_size: [32, 32], state_dim: 3, action_dim: 2, episode_frames: [5, 5]}
training:
  dataset_format: dummy
  num_samples: 5
  output_dir: run
  train_iters: 4
  save_interval: 2
  global_batch_size: 2
  lr_base: 1e-2
  lr_warmup_iters: 0
  ema_decay: 0.5
  use_lora: true  # so that the checkpoint refers to frozen weights
  lora_r: 1
  num_workers: 0
  visualdl: false
