# Layer-wise decay for any pretrained model: the nearer the input, the lower the rate.
# The scales are folded into each group's lr, so use a scheduler without an absolute floor (eta_min, min_lr).
optimizer:
  name: adamw
  lr: 5e-5
  rounding: stochastic
  weight_decay: 0.01
  depth: blocks                 # the real blocks, through all stages of a Swin or a ResNet
  layer_decay: 0.8              # for towers: [{rate: 0.8, modules: vision}, {rate: 0.9, modules: text}]
  param_groups:
  - name: no_decay
    role: no_decay
    weight_decay: 0
