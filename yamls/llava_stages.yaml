# LLaVA in one run: the projector, then the decoder too, then everything.
# Under DDP, wrap the model inside all_stages_trainable, or use the trainer's adapter.
optimizer:
  name: adamw
  lr: 1e-4
  rounding: stochastic
  stages:
  - name: align
    steps: 1000
    train_only: {modules: multi_modal_projector}
  - name: tune
    steps: 5000
    warmup_steps: 100           # ramps the decoder's rate, on top of any scheduler
    frozen_modules: vision_tower
  - name: full                  # no steps: it lasts to the end
