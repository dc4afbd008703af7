# The 111M size of Cerebras's gigaGPT, on OpenWebText. The larger sizes extend this file.
recipe: gpt
data:
  path: Skylion007/openwebtext
  validation_fraction: 0.0005
model: {depth: 10, width: 768, heads: 12}
train:
  duration: 9037 steps
  batch_size: 120
  micro_batch_size: 8
optimizer: {lr: 6e-4, warmup: 1525 steps}
