# AdamW in about four bytes a parameter: two for a bfloat16 weight, two for its state, and none for gradients.
# It rules out clipping, gradient accumulation and DDP. With transformers' Trainer, set max_grad_norm=0.
optimizer:
  name: adamw
  lr: 2e-5
  weight_decay: 0.01
  state_dtype: int8
  step_in_backward: true        # each gradient is used and freed as soon as it is complete
  param_groups:
  - {role: no_decay, weight_decay: 0}
