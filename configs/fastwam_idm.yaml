# The future video is generated first, and actions are inferred from it.
# It fits 8 devices of 80 GB with --recompute.
base: fastwam
model:
  variant: idm
