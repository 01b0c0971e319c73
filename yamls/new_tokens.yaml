# Train four tokens that were added to a pretrained language model, such as distilbert/distilgpt2.
# Resize the embeddings first. All other rows stay bit-identical, in a tied head and in a separate one.
optimizer:
  name: decoupled_adamw
  lr: 1e-2
  train_only: {role: [embedding, head], exclude: {role: no_decay}, rows: {last: 4}}   # not the position table
  drop_frozen: true
