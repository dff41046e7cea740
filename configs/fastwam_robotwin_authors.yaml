# The authors' RoboTwin recipe in full. It keeps their clipping even when the starting weights have none.
# It fits 8 devices of 80 GB with --recompute.
base: fastwam_robotwin
model:
  scaled_limit: 5
  clean_prompt: true
data:
  conventions: {replan_steps: 24}
training:
  save_interval: 2500
