# litgpt's TinyLlama 1.1B, without gradient accumulation. Every parameter decays.
# From Lightning-AI/litgpt at 26857050fe3ff627cd714fe92f5838f51a3d5efa:
# config_hub/pretrain/tinyllama.yaml and litgpt/pretrain.py.
optimizer:
  name: adamw
  lr: 4e-4
  betas: [0.9, 0.95]
  eps: 1e-8
  weight_decay: 0.1
  rounding: stochastic
  total_steps: 2_861_022        # 3e12 tokens at 512 x 2,048 a step. litgpt rounds down, and 3e12tok would round up
  schedule:
  - {from: 0, to: 1, steps: 2000}
  - {name: cosine, to: 0.1}
  clip_grad_norm: 1.0
