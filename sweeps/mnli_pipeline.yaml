# Compares the three ways to split BERT over a fast worker and one that is made four times slower.
# All three learn the same, so compare pipeline/step_seconds in MLflow.
extends: ../experiments/mnli_bert.yaml
resources: {workers: 2}
limits: {concurrency: 1}  # one at a time, so that the times are comparable and the profiles are shared
train:
  strategy: pipeline
  duration: 30 steps
  eval_every: 100%
  micro_batch_size: 4
pipeline:
  devices:
    - {name: fast}
    - {name: slow, slowdown: 4}
space:
  pipeline.allocation: [even, dynamic, optimal]
