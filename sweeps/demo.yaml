# Which depth is better, when each has its learning rate tuned?
extends: ../experiments/tiny_gpt.yaml
space:
  model.depth: [1, 2]
  optimizer.lr: {loguniform: [3e-4, 3e-2]}
search: {trials: 6, share_cells: true}
scheduler: asha
