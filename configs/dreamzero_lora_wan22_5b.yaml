# DreamZero 5B on DROID, with adapters of rank 4. The state and action layers train in full.
base: dreamzero_full_wan22_5b
training:
  use_lora: true
