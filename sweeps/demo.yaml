# Which depth is better, when each has its learning rate tuned?
extends: ../experiments/tiny_gpt.yaml
space:
  model.depth: [1, 2]
  optimizer.lr: {search: recommended}
search: {trials: 3}  # without this, it goes on until more is not worth it
