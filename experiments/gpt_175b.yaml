# The 175B size of gigaGPT. Its authors checked that it runs, not that it converges.
extends: gpt_111m.yaml
model: {depth: 96, width: 12288, heads: 96, init_std: 0.005}
train:
  duration: 663425 steps
  batch_size: 1472
  micro_batch_size: 2
  strategy: zero3
  activation_checkpointing: true
optimizer: {lr: 5e-6, warmup: 3317 steps, eps: 1e-10}
resources: {workers: 128, accelerator: gpu, accelerator_type: H100}
