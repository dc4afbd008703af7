# Stored trials are found by these ids. If this test fails, mend the code: never change an id here.
files:
  train.py: "def main(params, trial):\n    pass\n"
  text.txt: some text
  train.csv: "text,label\ngood,1\nbad,0\n"
  chat.csv: "instruction,output\nhello,hi\nthanks,welcome\n"
specs:
  - spec: {recipe: function, function: "train.py:main", objective.minimize: loss}
    ids: ["015b292683ce"]
  - spec:
      recipe: function
      function: train.py:main
      objective.minimize: loss
      code: ["*.txt"]
      params: {text: é, nothing: null, list: [1, 2.5], nested: {flag: true}, lr: 1}
      resources: {workers: 2, env: {MODE: fast}}
      space: {params.lr: [0.001, 1.0e-5]}
      seeds: 2
    ids: ["c584c721a327", "a267f92c338c", "0e52228af657", "e0aaa686353d"]
  - spec:
      recipe: function
      function: train.py:main
      objective.minimize: loss
      space: {params.lr: {loguniform: [0.0001, 0.1]}}
      scheduler: pbt
    ids: ["43b31ced928b"]
  - spec: {recipe: script, command: [python, train.py], params: {lr: 0.1}, objective.minimize: loss}
    ids: ["9b61d26555ad"]
  - spec:
      recipe: gpt
      data: {train: text.txt, tokenizer: char}
      train: {duration: 10M tokens, hard_stop: 50%}
      optimizer: {betas: [0.8, 0.9], groups: [{match: tokens, lr: 0.01}]}
      space: {model.depth: [2, 12], train.strategy: [ddp, zero3]}
    ids: ["0e63e14e003b", "f24563762df4", "13709c96dda5", "6f4bef346472"]
  - spec: {recipe: classify, model.name: google/bert_uncased_L-2_H-128_A-2, data.train: train.csv, train.duration: 2 epochs}
    ids: ["4b47413bc67a"]
  - spec: {recipe: chat, model.name: EleutherAI/pythia-14m, data.train: chat.csv, space: {lora.r: [4, 8]}}
    ids: ["894781f0a0c5", "c0b6855bd2a5"]
