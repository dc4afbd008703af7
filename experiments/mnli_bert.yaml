# Fine-tunes BERT to tell whether a premise entails a hypothesis (MNLI, Williams et al. 2018).
# For local files, add data.path=FOLDER data.validation=validation, where FOLDER holds train.csv and validation.csv.
recipe: classify
model:
  name: google-bert/bert-base-uncased
data:
  path: nyu-mll/multi_nli
  validation: validation_matched
  text: premise
  text_pair: hypothesis
  max_length: 128
train:
  duration: 1 epoch
  batch_size: 32
optimizer:
  lr: 3e-5
  warmup: 5%
