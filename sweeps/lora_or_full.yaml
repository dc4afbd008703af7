# For local files, set EMOTION to a folder with train.csv and validation.csv (columns text and label), and
# INSTRUCTIONS to a folder with train.csv (columns instruction and output).
# Afterwards: sweep results runs/lora_or_full --format markdown
description: Compares LoRA with full fine-tuning on two data sets, each at its own best learning rate.
recipe: chat
model: {name: EleutherAI/pythia-14m}
train: {duration: 30 steps, batch_size: 8, eval_every: 100%}
data: {max_length: 256}
space:
  dataset:
    grid:
      emotion: {data.path: "${env:EMOTION,dair-ai/emotion}", data.prompt: [text], data.answer: label, data.sample: 0.1}
      instructions: {data.path: "${env:INSTRUCTIONS,yahma/alpaca-cleaned}", data.validation_fraction: 0.02}
  method:
    grid:
      full: {lora.enabled: false, optimizer.lr: {choice: [3e-5, 3e-4]}}
      lora: {lora.r: 8, optimizer.lr: {choice: [1e-3, 1e-2]}}
blocks: [dataset]
baseline: {method: full}
seeds: {count: 4, top: 1}
