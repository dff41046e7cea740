# The authors' LIBERO recipe in full. It keeps their scaling and views even when the starting weights have others.
# Their data has a gripper of 0 closed and 1 open, which `eval` sees in the statistics.
# It fits 8 devices of 80 GB with --recompute.
base: fastwam_libero
model:
  view_size: [224, 224]
  mosaic: row
  scaling: min_max
  scaled_limit: 5
  clean_prompt: true
data:
  conventions: {replan_steps: 10}
