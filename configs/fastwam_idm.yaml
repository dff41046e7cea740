# The future video is generated first, and actions are inferred from it.
base: fastwam
model:
  variant: idm
