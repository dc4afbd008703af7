# Compares two encoders, each at its own best learning rate and batch size.
extends: ../experiments/emotion_bert.yaml
train.duration: 2 epochs
space:
  model.name: [google-bert/bert-base-uncased, distilbert/distilbert-base-uncased]
  optimizer.lr: {search: recommended}
  train.batch_size: {choice: [16, 32, 64]}
search: {tolerance: 0.005, share_cells: true}  # half a point of accuracy
proxy: auto
objective: {maximize: eval/accuracy}
