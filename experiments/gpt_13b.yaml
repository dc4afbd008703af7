# The 13B size of gigaGPT. Its authors checked that it runs, not that it converges.
extends: gpt_111m.yaml
model: {depth: 40, width: 5120, heads: 40, init_std: 0.014}
train:
  duration: 116223 steps
  batch_size: 1080
  micro_batch_size: 2
  strategy: zero3
  activation_checkpointing: true
optimizer: {lr: 1.2e-4, warmup: 581 steps, eps: 1e-9}
resources: {workers: 8, accelerator: gpu, accelerator_type: H100}
