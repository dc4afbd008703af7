# How does the loss fall with the length of the run? The eight runs share their flat part, so only their cooldowns
# are trained apart. That needs the warmup and the evaluations in steps, not as shares of each run.
extends: ../experiments/tiny_gpt.yaml
train.eval_every: 250 steps
optimizer: {schedule: wsd, warmup: 50 steps, decay: 10%, decay_shape: sqrt, min_lr_ratio: 0}
space:
  train.duration: [500, 1000, 1500, 2000, 2500, 3000, 3500, 4000]
objective: {minimize: eval/loss, at: last}
