# Actions see the future video while it is denoised.
# It fits 8 devices of 80 GB with --recompute.
base: fastwam
model:
  variant: joint
