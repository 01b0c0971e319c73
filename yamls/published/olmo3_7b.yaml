# OLMo 3 7B, the first part of pre-training. That run left this schedule at step 597,046 for a longer one.
# From allenai/OLMo-core at fa6c5014c9f6e9ee789da2d9c20d5126fee8df0d:
# src/scripts/official/OLMo3/OLMo-3-1025-7B-pretrain-1.py and src/olmo_core/optim/{scheduler,adamw}.py.
optimizer:
  name: adamw
  lr: 3e-4
  betas: [0.9, 0.95]
  eps: 1e-8
  weight_decay: 0.1
  rounding: stochastic
  total_steps: 5e12tok
  tokens_per_step: 4_194_304    # 512 sequences of 8,192
  schedule:                     # OLMo counts steps from 1, so each phase comes one step early
  - {from: 1/2000, to: 1, steps: 1999}
  - {name: cosine, to: 0.1}
  - {name: constant, steps: 1}
  clip_grad_norm: 1.0
  skip_spikes: {sigma: 6, window: 128}
  param_groups:
  - {role: embedding, weight_decay: 0}   # norms do decay
