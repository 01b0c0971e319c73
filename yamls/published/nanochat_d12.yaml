# nanochat at depth 12, its reference size, where it scales no rate or decay. The names are those of its GPT class.
# From karpathy/nanochat at 92d63d4e8bb4df75c3b71618f31ddde2378b2bcd:
# scripts/base_train.py and nanochat/{gpt,optim}.py.
optimizer:
  name: adamw
  lr: 0.2                       # the default group: smear_gate, smear_lambda and backout_lambda
  betas: [0.8, 0.95]
  eps: 1e-10
  weight_decay: 0
  rounding: stochastic
  total_steps: 2520             # 12 tokens for each weight of the blocks and the head, at 524,288 a step
  schedule:
  - {from: 1/40, to: 1, steps: 39}
  - {name: constant}
  - {to: 0.05, steps: 65%}
  param_groups:
  - {modules: lm_head, lr: 0.008, betas: [0.8, 0.96], weight_decay: 0.01}
  - {modules: wte, lr: 0.3, betas: [0.8, 0.995], weight_decay: 0.001}
  - {modules: value_embeds, lr: 0.15, betas: [0.8, 0.995], weight_decay: 0.01}
  - {modules: resid_lambdas, lr: 0.005, weight_decay: 0.05}
  - {modules: x0_lambdas, lr: 0.5, betas: [0.96, 0.95]}
  - name: blocks
    modules: transformer.h
    optimizer: decoupled_muon
    lr: 0.002                   # with ten times the block's schedule, which keeps weight_decay under the
    schedule:                   # 1e-3 that draws a warning. The peak is nanochat's 0.02
    - {from: 10/40, to: 10, steps: 39}
    - {name: constant}
    - {to: 0.5, steps: 65%}
    adjust_lr_fn: original
    momentum:
    - {from: 0.85, to: 0.97, steps: 400}
    - {name: constant}
    - {to: 0.9, steps: 65%}
    weight_decay: {name: cosine, from: 0.00056, to: 0}   # decoupled: nanochat's 0.28 times lr
