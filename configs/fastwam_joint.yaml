# Actions see the future video while it is denoised.
base: fastwam
model:
  variant: joint
