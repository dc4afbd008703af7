# The second stage searches around the coarse winner, and runs every trial to its end.
extends: ../experiments/tiny_gpt.yaml
needs: {coarse: coarse.yaml}
space:
  optimizer.lr: {near: coarse, factor: 3}
  optimizer.weight_decay: {near: coarse, factor: 3}
search:
  trials: 6
  learn_from: coarse
  start:  # with that winner, so that this stage cannot end on a worse one
    optimizer.lr: ${best:coarse,optimizer.lr}
    optimizer.weight_decay: ${best:coarse,optimizer.weight_decay}
