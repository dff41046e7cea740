# The authors' RoboTwin set-up: the head's view above both wrists'. Order them with data.cameras.
base: fastwam
model:
  view_size: [256, 320]
  mosaic: robotwin
  scaling: mean_std
