# Tunes the 111M model's optimizer, and puts unpromising trials aside.
extends: ../experiments/gpt_111m.yaml
space:
  optimizer.lr: {loguniform: [2e-4, 6e-3]}
  optimizer.weight_decay: {loguniform: [0.01, 0.3]}
  optimizer.warmup: {choice: [5%, 15%]}
search: {trials: 16}
scheduler: auto
resources: {accelerator: gpu}
