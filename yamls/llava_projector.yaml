# LLaVA, first phase: align the projector between a frozen encoder and a frozen decoder.
optimizer:
  name: adamw
  lr: 1e-3
  rounding: stochastic
  weight_decay: 0
  train_only: {modules: multi_modal_projector}
