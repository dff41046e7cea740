# LingBot-VA in its published proportions at a size that a CPU can time, on LIBERO-shaped dummy clips of uneven length.
model:
  model_type: lingbot_va
  dit: {layers: 6, width: 384, heads: 3, mlp: 1792, text_width: 512}
  vae: {width: 10, decoder_width: 16}
  text: {layers: 2, width: 512, heads: 8, mlp: 1280, vocab_size: 8192}
  clip_frames: [4, 12]
data:
  dummy: {cameras: 2, image_size: [128, 128], state_dim: 8, action_dim: 7, words: [8, 20], episode_frames: [60, 120]}
training:
  train_iters: 10
  per_device_batch_size: 2
  lr_warmup_iters: 0
  num_workers: 0
