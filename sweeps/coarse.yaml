# The first of three stages: a wide search, which stops weak trials early. `sweep run sweeps/seeds.yaml` runs all three.
extends: ../experiments/tiny_gpt.yaml
space:
  optimizer.lr: {loguniform: [1e-4, 1e-1]}
  optimizer.weight_decay: {loguniform: [0.003, 1]}
search: {trials: 10}
scheduler: asha
