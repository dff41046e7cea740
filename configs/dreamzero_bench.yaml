# DreamZero 5B's proportions and its DROID sequence at a size that a CPU can time. The frozen encoders are pseudo-random.
model:
  model_type: dreamzero
  dit: {layers: 6, width: 384, heads: 3, mlp: 1792, in_channels: 48, out_channels: 48, text_width: 512, image_width: 160}
  vae: {version: "2.2", channels: 48, width: 8, decoder_width: 8, blocks: 1}
  text: {layers: 3, width: 512, heads: 8, mlp: 1280, vocab_size: 8192}
  clip: {layers: 4, width: 160, heads: 2, mlp: 640}
  hidden_width: 128
  mosaic: droid
  view_size: [80, 160]
data:
  augment: false
  dummy: {cameras: 3, image_size: [80, 160], state_dim: 8, action_dim: 8, episode_frames: [120, 200]}
training:
  train_iters: 10
  per_device_batch_size: 1
  lr_warmup_iters: 0
  num_workers: 0
