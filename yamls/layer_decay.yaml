# Layer-wise decay for BERT, ViT and their kin: the nearer the input, the lower the rate.
# The scales are folded into each group's lr, so use a scheduler without an absolute floor (eta_min, min_lr).
optimizer:
  name: adamw
  lr: 5e-5
  weight_decay: 0.01
  layer_decay: 0.8              # with several stacks: {rate: 0.8, stack: encoder.layer}
  param_groups:
  - name: no_decay
    role: [norm, bias]
    weight_decay: 0
