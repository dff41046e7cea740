# The authors' recipe for fine-tuning X-VLA. Start from --pretrained-checkpoint 2toINF/X-VLA-Pt.
# It fits 1 device of 80 GB.
base: xvla
training:
  train_iters: 50000
  per_device_batch_size: 16
  # For the first 1,000 steps only the soft prompts and the two action layers learn.
  lr_delay: {vision: 1000, projector: 1000, language: 1000, vlm_proj: 1000, aux_visual_proj: 1000, pos_emb: 1000,
             blocks: 1000, norm: 1000}
  lr_decay_style: constant
  lr_warmup_iters: 0
