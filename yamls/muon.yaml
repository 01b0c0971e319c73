# Muon for hidden matrices, experts and convolutions, and AdamW for the rest, as one optimizer.
optimizer:
  name: decoupled_adamw         # embeddings, the head and routers
  lr: 3e-4
  weight_decay: 3e-5            # decoupled: torch's 0.1, already multiplied by lr
  param_groups:
  - name: hidden
    role: matrix                # never an embedding, the head or a norm
    exclude: {role: [router, no_decay]}
    optimizer: decoupled_muon   # inherits lr and weight_decay
  - name: no_decay
    role: no_decay
    weight_decay: 0
