# `python trainer.py --help` lists the keys and their defaults. The shared ones are in config.py.
# A key that you add at the top level here replaces its default.
defaults:
  - schema
  - _self_
  - experiment: null
  - algorithm: ppo  # after the experiment, whose settings are tuned for PPO
  - curriculum: null
  - sweep: null
  - override hydra/job_logging: none

hydra:
  # To the microsecond, so that runs which start together do not share a folder.
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
