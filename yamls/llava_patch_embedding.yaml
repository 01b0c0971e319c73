# LLaVA: adapt to a new kind of image by training the patch embedding alone.
optimizer:
  name: adamw
  lr: 1e-4
  rounding: stochastic
  train_only: {modules: patch_embedding}
