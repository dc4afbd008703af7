# Tunes the 111M model at a sixth of its width. Under muP, what is best here stays best there.
extends: ../experiments/gpt_111m.yaml
model: {parametrization: mup, base_width: 128, width: 128, heads: 2}  # heads of 64, as in the large model
train.micro_batch_size: 24
space:
  optimizer.lr: {search: recommended}
  model.init_std: {search: recommended}
  model.input_multiplier: {search: recommended}
  model.output_multiplier: {search: recommended}
search: {tolerance: 0.3%}
resources: {accelerator: gpu}
