# The first of three stages: a wide search, which stops weak trials early. `sweep run sweeps/seeds.yaml` runs all three.
extends: ../experiments/tiny_gpt.yaml
space:
  optimizer.lr: {search: recommended}
  optimizer.weight_decay: {search: recommended}
search: {tolerance: 3%}
