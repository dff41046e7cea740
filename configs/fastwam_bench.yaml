# FastWAM in its published proportions at a size that a CPU can time, on LIBERO-shaped dummy data.
model:
  model_type: fastwam
  video: {layers: 6, width: 384, heads: 3, mlp: 1792, text_width: 512}
  expert_width: 128
  expert_mlp: 512
  vae: {width: 8, decoder_width: 8, blocks: 1}
  text: {layers: 2, width: 512, heads: 8, mlp: 1280, vocab_size: 8192}
data:
  dummy: {cameras: 2, image_size: [224, 224], state_dim: 8, action_dim: 7, words: [6, 18], episode_frames: [60, 120]}
training:
  train_iters: 10
  per_device_batch_size: 2
  lr_base: 1e-4
  lr_warmup_iters: 0
  num_workers: 0
