# Megatron's GPT-3 175B, at its full batch of 1,536 sequences.
# From NVIDIA/Megatron-LM at d98e8a64ddf34856e74b24714e3bedb2f5a39553: examples/gpt3/train_gpt3_175b_distributed.sh,
# megatron/core/optimizer_param_scheduler.py and megatron/core/optimizer/__init__.py.
optimizer:
  name: adamw
  lr: 6e-5
  betas: [0.9, 0.95]
  eps: 1e-8
  weight_decay: 0.1
  rounding: stochastic
  total_steps: 500_000
  schedule:                     # the decay ends at step 430,000, and the floor holds from there
  - {from: 0, to: 1, steps: 430}
  - {name: cosine, to: 0.1, steps: 429_570}
  clip_grad_norm: 1.0
  param_groups:
  - {name: no_decay, ndim: 1, weight_decay: 0}   # position tables do decay
