# @package _global_
# What sweep=slurm does, on this machine: all jobs start at once. Needs the submitit extra.
defaults:
  - override /hydra/launcher: submitit_local
hydra:
  mode: MULTIRUN
  launcher:
    timeout_min: 1440
