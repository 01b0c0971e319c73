# LLaVA: train the encoder and the projector against a frozen decoder.
optimizer:
  name: adamw
  lr: 1e-4
  rounding: stochastic
  frozen_modules: [language_model, lm_head]
  param_groups:
  - name: encoder
    modules: vision_tower
    lr_scale: 0.1               # it is pretrained, and the projector is not
