# ModernBERT-base's last phase. It goes on from the moments of the phase before, at step 0 of this schedule.
# Pass tokens_per_step: the mean without padding, which is at most 576 x 8,192.
# From AnswerDotAI/ModernBERT at 0e9dbe6d36000cfe81114e6937686b4982122a71:
# yamls/modernbert/modernbert-base-learning-rate-decay.yaml, src/scheduler.py and main.py.
optimizer:
  name: optimi.StableAdamW      # from torch-optimi, whose Kahan summation is safe on bfloat16 weights
  lr: 3e-4
  betas: [0.9, 0.98]
  eps: 1e-6
  weight_decay: 1e-5
  decouple_lr: true
  total_steps: 50e9tok
  schedule: {name: sqrt, from: 1, to: 0.001}
  param_groups:
  - {name: no_decay, ndim: 1, weight_decay: 0}
