# What transformers' Trainer does when no argument is given. Pass steps_per_epoch.
# From huggingface/transformers at fd798335c275520af034c678b35e8167820c7c80: src/transformers/training_args.py.
optimizer:
  name: adamw
  lr: 5e-5
  betas: [0.9, 0.999]
  eps: 1e-8
  weight_decay: 0
  rounding: stochastic
  total_steps: 3ep
  schedule: linear              # starts at the full rate, and would reach 0 one step after the last
  clip_grad_norm: 1.0
