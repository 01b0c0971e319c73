# Muon for the hidden matrices and AdamW for the rest, as one optimizer. Needs torch 2.9 or later.
optimizer:
  name: adamw
  lr: 3e-4
  weight_decay: 0.1
  param_groups:
  - name: hidden
    role: matrix                # never an embedding, the head or a norm
    ndim: 2                     # torch's Muon takes no convolutions or stacked experts
    optimizer: muon             # inherits lr and weight_decay
    adjust_lr_fn: match_rms_adamw
  - name: no_decay
    role: no_decay
    weight_decay: 0
