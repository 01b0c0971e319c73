# distilgpt2: the same as one_attention_layer.yaml, with a pattern of scales over the layers.
# A scale takes the decay down with the rate, so the held blocks do not shrink.
optimizer:
  name: decoupled_adamw
  lr: 1e-4
  weight_decay: 1e-4
  frozen_modules: [wte, lm_head, wpe, ln_f]   # a pattern covers the blocks, and these lie outside them
  block_pattern:
    pattern: [tuned, held, held, held, held, held]   # repeated to the stack's length
    blocks:
      tuned:
        ln_1: {lr_scale: 1.e-12}
        ln_2: {lr_scale: 1.e-12}
        mlp: {lr_scale: 1.e-12}
      held: {lr_scale: 1.e-12}  # 0 would freeze them, and save their gradients and state
