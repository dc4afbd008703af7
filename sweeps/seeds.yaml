# The third stage repeats the three best configurations on new seeds, to show whether their order is noise.
extends: ../experiments/tiny_gpt.yaml
needs: {fine: fine.yaml}
space:
  configuration: {top: fine, count: 3}
seeds: [1, 2, 3]
