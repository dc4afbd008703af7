# Compares LoRA ranks, each at its own best learning rate.
extends: ../experiments/chat_lora.yaml
space:
  lora.r: [2, 8, 32]
  optimizer.lr: {loguniform: [1e-5, 3e-3]}
search: {trials: 8, share_cells: true}
scheduler: asha
