# Freeze by module path. Whole segments match, so layers.1 is not layers.10.
# From the command line:
#   optfactory explain yamls/freeze_modules.yaml --model M frozen_modules='tok_embeddings,layers.0.attention'
optimizer:
  name: adamw
  lr: 1e-4
  rounding: stochastic
  frozen_modules: [tok_embeddings]
