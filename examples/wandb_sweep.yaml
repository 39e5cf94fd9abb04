# From the repository's root:
#   wandb sweep examples/wandb_sweep.yaml
#   wandb agent <the id that it prints>
program: trainer.py
method: bayes
metric:
  name: eval/return
  goal: maximize
parameters:
  env:
    value: CartPole-v1
  num_frames:
    value: 20000
  learning_rate:
    distribution: log_uniform_values
    min: 0.00001
    max: 0.003
  schedule.learning_rate:
    values: [constant, linear]
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - ${args_no_hyphens}
