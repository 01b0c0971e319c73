# torchtitan's Llama 3 8B. Every parameter decays.
# From pytorch/torchtitan at b5bcd76c66d0acb1a08b176d9639425bc55e0b2a, under torchtitan/:
# models/llama3/config_registry.py, components/optimizer/{optimizer,lr_scheduler}.py and config/configs.py.
optimizer:
  name: adamw
  lr: 3e-4
  betas: [0.9, 0.95]
  eps: 1e-8
  weight_decay: 0.1
  rounding: stochastic
  total_steps: 1000
  schedule: {name: linear, warmup: 200}   # starts at 1/200, and would reach 0 one step after the last
  clip_grad_norm: 1.0
