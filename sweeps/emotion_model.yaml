# For local files, add data.path=FOLDER, where FOLDER holds train.csv, validation.csv and test.csv.
# Afterwards: sweep export runs/emotion_model --to winner --register emotion
description: Tunes a small BERT to tell six emotions in tweets (Saravia et al. 2018), and scores it on the test rows.
recipe: classify
model: {name: google/bert_uncased_L-2_H-128_A-2}
data: {path: dair-ai/emotion, validation: validation, test: test}
train: {duration: 2 epochs, batch_size: 32}
optimizer: {warmup: 5%}
space:
  optimizer.lr: {loguniform: [1e-4, 3e-3]}
search: {trials: 6}
scheduler: asha
