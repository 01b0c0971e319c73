# nanotron's example Llama. Every parameter decays.
# From huggingface/nanotron at 2411b022a75fb7f7561a1bb4166706da5e1b76de:
# examples/config_tiny_llama.yaml and src/nanotron/helpers.py.
optimizer:
  name: adamw
  lr: 3e-4
  betas: [0.9, 0.95]
  eps: 1e-8
  weight_decay: 0.01
  rounding: stochastic
  total_steps: 2000
  schedule:                     # the decay ends at step 15, and a rate of 1e-5 holds from there
  - {from: 0, to: 1, steps: 2}
  - {name: cosine, to: 1/30, steps: 13}
  clip_grad_norm: 1.0
