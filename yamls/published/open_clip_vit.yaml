# open_clip's defaults for a ViT, as of release 3.3.0. Pass steps_per_epoch.
# From mlfoundations/open_clip at 30573618fc375b12f094ef64cb3a1391cf611c45:
# src/open_clip_train/{params,main,scheduler}.py.
optimizer:
  name: adamw
  lr: 5e-4
  betas: [0.9, 0.98]
  eps: 1e-6
  weight_decay: 0.2
  rounding: stochastic
  total_steps: 32ep
  schedule: {name: cosine, warmup: 10_000}
  param_groups:
  - {name: no_decay, ndim: [0, 1], weight_decay: 0}   # position tables do decay
