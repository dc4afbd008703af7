# Compares two encoders, each at its own best learning rate and batch size.
extends: ../experiments/emotion_bert.yaml
train.duration: 2 epochs
space:
  model.name: [google-bert/bert-base-uncased, distilbert/distilbert-base-uncased]
  optimizer.lr: {loguniform: [1e-5, 1e-3]}
  train.batch_size: {choice: [16, 32, 64]}
search: {trials: 12, share_cells: true}
scheduler: asha
objective: {maximize: eval/accuracy}
