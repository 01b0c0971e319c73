# LoRA+ on a PEFT model: the B matrices learn 16 times as fast as the A matrices.
# The glob also takes an embedding's lora_embedding_B. The base model came frozen, and stays so.
optimizer:
  name: adamw
  lr: 1e-4
  rounding: stochastic
  weight_decay: 0
  drop_frozen: true
  param_groups:
  - name: lora_B
    modules: lora_*B
    lr_scale: 16
