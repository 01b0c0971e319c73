# Train four tokens that were added to a pretrained language model, such as GPT-2, Llama or BERT, and its LoRA if it has one.
# Resize the embeddings first. All other rows stay bit-identical, in a tied head, a separate one and a head's bias.
optimizer:
  name: decoupled_adamw
  lr: 1e-2
  on_empty: ignore   # a model may have no LoRA and no token types
  enable_grad: &new_tokens   # PEFT has frozen them
    # In a padded vocabulary, such as Qwen's or Pythia's, the new tokens are not the last rows. Give their ids: 151665-151668.
    rows: {last: 4}
    role: [embedding, head]
    exclude:
    - {role: no_decay, ndim: 2-4}   # position tables
    - token_type|lora_|original_module
  train_only:
  - *new_tokens
  - lora_
  - {param_str_match: modules_to_save, exclude: {role: [embedding, head]}}
  param_groups:
  - {name: lora, param_str_match: lora_, lr: 2e-4}
  - {name: saved, param_str_match: modules_to_save, exclude: {role: [embedding, head]}, lr: 2e-4}
  drop_frozen: true
