# SmolVLM2 in its published proportions at a size that a CPU can time, on dummy data.
model:
  model_type: vlm
  vision: {layers: 6, width: 384, heads: 6, mlp: 1536, patch: 4, image_size: 32}
  language: {layers: 15, width: 288, heads: 9, key_heads: 3, head_size: 32, mlp: 768}
  vocab_size: 24640
data:
  dummy: {words: [20, 60]}
training:
  train_iters: 10
  per_device_batch_size: 1
  lr_warmup_iters: 0
  num_workers: 0
