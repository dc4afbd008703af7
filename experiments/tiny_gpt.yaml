# A character-level GPT that trains in seconds on a CPU.
# `make demo` writes its text, Python's own language reference, to ../runs/demo.txt.
recipe: gpt
data:
  train: ../runs/demo.txt
  tokenizer: char
model: {depth: 2, width: 64, heads: 4, context: 64}
train:
  duration: 300 steps
  batch_size: 16
optimizer:
  lr: 3e-3
