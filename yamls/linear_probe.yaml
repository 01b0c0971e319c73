# Train only the classifier of a pretrained image model, such as timm/resnet18.a1_in1k.
# Frozen weights alone are not enough: BatchNorm's running statistics would still move.
optimizer:
  name: adamw
  lr: 1e-2
  rounding: stochastic
  weight_decay: 0
  train_only: {role: task_head}   # in however many layers; role: head is only the last
  freeze_norm_stats: true
  drop_frozen: true
