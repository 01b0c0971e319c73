# DINOv2's ViT-L/16 on ImageNet-1k, for the student: a `backbone` and a `dino_head`.
# From facebookresearch/dinov2 at b8931f7bf91576930313be2c6d6af376033b35f0, under dinov2/:
# configs/ssl_default_config.yaml, train/train.py and utils/{config,param_groups,utils}.py.
optimizer:
  name: adamw
  lr: 0.005656854249492381      # 0.004 * sqrt(batch / 1024), for 64 images on each of 32 GPUs
  betas: [0.9, 0.999]
  eps: 1e-8
  weight_decay: {name: cosine, from: 0.04, to: 0.4}
  rounding: stochastic
  total_steps: 125_000          # 100 epochs of 1,250
  schedule:                     # the warm-up's 12,500 steps include both 0 and the peak
  - {from: 0, to: 1, steps: 12_499}
  - &peak {name: constant, steps: 1}
  - &decay {name: cosine, to: 1e-6/0.005656854249492381}
  layer_decay: 0.9
  depth: blocks
  on_overlap: merge
  param_groups:
  - {name: no_decay, param_str_match: '\.bias$|norm|gamma', weight_decay: 0}   # tokens and positions do decay
  - {modules: patch_embed, lr_scale: 0.2}
  - modules: last_layer         # still for one epoch, while its moments build up
    schedule:
    - {name: constant, from: 0, steps: 1250}
    - {from: 1250/12499, to: 1, steps: 11_249}
    - *peak
    - *decay
