# Pre-training, with a warm-up, a long stable stretch and a short decay.
# To train for longer, resume a checkpoint from before the decay with a larger total_steps.
optimizer:
  name: decoupled_adamw
  lr: 3e-4
  weight_decay: 3e-5            # decoupled: torch's 0.1 at this rate
  total_steps: 10_000
  schedule: {name: wsd, warmup: 200, decay: 10%, floor: 0.1}   # in steps, the warm-up stays put if the run grows
  clip_grad_norm: 1.0
  on_nonfinite: skip
  monitor_every: 50
  param_groups:
  - name: no_decay
    role: no_decay
    weight_decay: 0
