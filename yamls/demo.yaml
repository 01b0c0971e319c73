# What `make demo` trains with. It fits any language model of three blocks or more.
optimizer:
  name: decoupled_adamw
  lr: 5e-4
  weight_decay: 1e-5            # decoupled: not multiplied by lr
  total_steps: 200              # the demo passes its own
  schedule: {name: cosine, warmup: 10%, floor: 0.1}
  clip_grad_norm: 1.0
  monitor_every: 10
  depth: blocks
  disable_grad:
  - {layers: 0, exclude: {role: norm}}   # the first block, but for its norms
  param_groups:
  - name: no_decay
    role: no_decay
    weight_decay: 0
  - name: embedding
    role: embedding
    exclude: {role: no_decay}   # the position table
    lr_scale: 0.5
