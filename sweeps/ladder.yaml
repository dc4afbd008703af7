# How do the loss and the best learning rate scale? Four sizes at three lengths, each with its own best rate.
# The runs of one size and rate share their flat part. Afterwards: sweep fit sweeps/ladder.yaml --at 400K,1M
extends: ../experiments/tiny_gpt.yaml
train.eval_every: 100 steps
optimizer: {schedule: wsd, warmup: 20 steps, decay: 20%, min_lr_ratio: 0}
space:
  model.width: [16, 24, 40, 64]
  train.duration: [200, 400, 800]
  optimizer.lr: {logrange: [0.002, 0.032], count: 5}
objective: {minimize: eval/loss, at: last}
