# Tunes the 111M model's optimizer on shorter runs, and confirms the best at full length.
extends: ../experiments/gpt_111m.yaml
space:
  optimizer.lr: {search: recommended}
  optimizer.weight_decay: {search: recommended}
  optimizer.warmup: {search: recommended}
search: {tolerance: 0.3%}
proxy: auto
resources: {accelerator: gpu}
