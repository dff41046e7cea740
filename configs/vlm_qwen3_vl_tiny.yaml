# Every part of Qwen3-VL, shrunk until it trains in seconds. Pack for it with `--model-path builtin:qwen3_vl`.
model:
  model_type: vlm
  architecture: qwen3_vl
  tokenizer: "builtin:qwen3_vl"
  qwen_vision: {layers: 2, width: 32, heads: 2, mlp: 64, patch: 8, position_side: 6, deepstack: [0]}
  language: {layers: 2, width: 64, heads: 4, key_heads: 2, head_size: 16, mlp: 128,
             rope_base: 5e6, rope_sections: [4, 2, 2], qk_norm: true, epsilon: 1e-6}
  vocab_size: 512
  tie_embeddings: true
training:
  train_iters: 300
  lr_base: 3e-3
  lr_warmup_iters: 5
  min_lr: 1e-4
  num_workers: 0
