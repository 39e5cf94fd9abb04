# @package _global_
# Optuna searches for the best value of best_metric. Needs the optuna extra.
defaults:
  - override /hydra/sweeper: optuna
hydra:
  mode: MULTIRUN
  sweeper:
    direction: maximize
    n_trials: 20
    n_jobs: 1
    max_failure_rate: 1.0  # a trial that diverges ends no search
    sampler:
      seed: 0  # so that repeating an interrupted search meets the same trials again
    params:
      learning_rate: tag(log, interval(1e-5, 3e-3))
      gae_lambda: interval(0.8, 1.0)
      ppo_epoch: range(2, 11)
