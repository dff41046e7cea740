# A small diffusion policy that learns PushT from its 206 human demonstrations, in minutes on a CPU.
#   paddle-embodied train --config-file examples/pusht.yaml --dataset-path pusht_cchi_v7_replay.zarr
#   paddle-embodied eval outputs/pusht --benchmark pusht --output-dir outputs/pusht/eval
model:
  model_type: diffusion
  pushing: {goal: [256, 256, 0.785398], near: [15, 0.15], strictness: 3, mirror: true}
  scaling: mean_std
  action_horizon: 16
  drop_last_steps: 0
  mlp: {width: 256, blocks: 3}
  time_width: 16
  noise: {predicts: velocity, sampler: ddim, spacing: trailing, temperature: 0, clip: null}
  noise_draws: 4
  inference_steps: 5
data:
  cameras: []
  fps: 10
  conventions: {replan_steps: 4}
training:
  output_dir: outputs/pusht
  train_iters: 13000
  global_batch_size: 64
  per_device_batch_size: 64
  lr_base: 2e-3
  lr_warmup_iters: 100
  min_lr: 0
  adam_beta2: 0.99
  weight_decay: 0.05
  num_workers: 0
  log_interval: 100
