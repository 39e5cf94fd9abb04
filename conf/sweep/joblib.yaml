# @package _global_
# Jobs side by side on this machine, one for each core. Needs the joblib extra.
defaults:
  - override /hydra/launcher: joblib
hydra:
  mode: MULTIRUN
