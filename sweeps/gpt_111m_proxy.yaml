# Tunes the 111M model at a sixth of its width. Under muP, what is best here stays best there.
extends: ../experiments/gpt_111m.yaml
model: {parametrization: mup, base_width: 128, width: 128, heads: 2}  # heads of 64, as in the large model
train.micro_batch_size: 24
space:
  optimizer.lr: {loguniform: [1e-3, 1e-1]}
  model.init_std: {loguniform: [0.02, 0.3]}
  model.input_multiplier: {loguniform: [0.5, 16]}
  model.output_multiplier: {loguniform: [0.25, 8]}
search: {trials: 24}
scheduler: auto
resources: {accelerator: gpu}
