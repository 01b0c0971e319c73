# Fit a new head on a frozen model first, so that its early gradients do not disturb the pretrained weights.
# Then unfreeze the layers from the top, each with a short warm-up of its own.
optimizer:
  name: adamw
  lr: 5e-5
  rounding: stochastic
  weight_decay: 0.01
  total_steps: 2_000            # or leave it to a trainer's adapter
  clip_grad_norm: 1.0
  depth: blocks
  freeze_norm_stats: true
  layer_decay: 0.9
  stages:
  - {name: probe, steps: 10%, train_only: {role: [task_head, head]}, lr_scale: 20}   # head: for a tied one
  - {name: tune, unfreeze_every: 1%, warmup_steps: 1%, schedule: cosine}
  param_groups:
  - name: no_decay
    role: no_decay
    weight_decay: 0
