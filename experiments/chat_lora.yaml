# Fine-tunes a small chat model with LoRA, under its own chat template.
# For a local table with the columns instruction and output, add data.train=FILE data.path=null.
# If its rows form conversations, also add data.parent_id=COLUMN.
recipe: chat
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: yahma/alpaca-cleaned
lora:
  r: 8
  alpha: 16
train:
  duration: 500 steps
  batch_size: 8
optimizer:
  lr: 2e-4
  warmup: 5%
