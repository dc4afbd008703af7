# The 70B size of gigaGPT. Its authors checked that it runs, not that it converges.
extends: gpt_111m.yaml
model: {depth: 80, width: 8192, heads: 64, init_std: 0.01}
train:
  duration: 663425 steps
  batch_size: 1472
  micro_batch_size: 2
  strategy: zero3
  activation_checkpointing: true
optimizer: {lr: 1e-4, warmup: 3317 steps, eps: 1e-9}
resources: {workers: 32, accelerator: gpu, accelerator_type: H100}
