# The usual start: AdamW, with no decay on norms, biases, other vectors and position tables.
# Roles are read from the model's structure, so this block is right for any architecture.
optimizer:
  name: adamw
  lr: 3e-4
  rounding: stochastic          # without it, bfloat16 weights lose most of a small update
  betas: [0.9, 0.95]
  weight_decay: 0.1
  param_groups:
  - name: no_decay
    role: no_decay
    weight_decay: 0
