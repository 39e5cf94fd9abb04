# @package _global_
# A Slurm job for each run. One that is preempted or out of time saves, is queued again, and
# continues. Add hydra.launcher.partition=... as your cluster needs. Needs the submitit extra.
defaults:
  - override /hydra/launcher: submitit_slurm
hydra:
  mode: MULTIRUN
  launcher:
    cpus_per_task: 2
    mem_gb: 4
    timeout_min: 240
    max_num_timeout: 20
