# wandb sweep experiments/sweep.yaml, then start the agent that it prints.
method: bayes
metric:
  name: val/cider
  goal: maximize
command: [captioning, train, hard, "${args}"]
parameters:
  data:
    value: coco-1k
  lr:
    distribution: log_uniform_values
    min: 0.0005
    max: 0.006
  batch_size:
    values: [16, 32]
  samples:
    values: [4, 16, 64]
  entropy_weight:
    values: [0.0, 0.02, 0.05]
