# The authors' LIBERO set-up: two views, and actions that are six moves and a gripper.
# It fits 8 devices of 80 GB with --recompute.
base: fastwam
model:
  delta_action_dims: [0, 1, 2, 3, 4, 5]
