# The authors' RoboTwin set-up: the head's view above both wrists'. Order them with data.cameras.
# It fits 8 devices of 80 GB with --recompute.
base: fastwam
model:
  view_size: [256, 320]
  mosaic: robotwin
  scaling: mean_std
