# @package _global_
# Search for the settings with the best value of best_metric. Needs the optuna extra.
# briskrl/search/sweeper.py has the keys of hydra.sweeper.
defaults:
  - override /hydra/sweeper: briskrl
hydra:
  mode: MULTIRUN
  output_subdir: null
  sweep:
    subdir: .
  hydra_logging:
    root:
      level: WARNING  # the search shows its own progress
