# Compares LoRA ranks, each at its own best learning rate.
extends: ../experiments/chat_lora.yaml
space:
  lora.r: [2, 8, 32]
  optimizer.lr: {search: recommended}
search: {tolerance: 0.5%, share_cells: true}
proxy: auto
