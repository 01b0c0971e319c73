# The usual fine-tune of a classifier: no decay on norms and biases, and a faster new head.
# With transformers' Trainer, lr: ${trainer:learning_rate} takes the rate from its arguments.
optimizer:
  name: adamw
  lr: 2e-5
  weight_decay: 0.01
  rounding: stochastic
  on_overlap: merge             # the head's bias gets both settings
  param_groups:
  - {role: no_decay, weight_decay: 0}
  - {role: task_head, lr_scale: 10}
