# Fine-tunes BERT to tell six emotions in tweets (Saravia et al. 2018).
# For local files, add data.path=FOLDER, where FOLDER holds train.csv and test.csv.
recipe: classify
model:
  name: google-bert/bert-base-uncased
data:
  path: dair-ai/emotion
  validation: test
  max_length: 128
train:
  duration: 3 epochs
  batch_size: 32
optimizer:
  lr: 5e-5
  warmup: 5%
