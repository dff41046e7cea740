imports: [../../examples/extension/mlp_policy, normed_policy.py]
model: {model_type: normed_policy, width: 16}
training: {dataset_format: dummy, lr_base: 3e-3, num_workers: 0, visualdl: false}
