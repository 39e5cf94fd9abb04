# @package _global_
# Proximal policy optimisation. Its settings are the defaults in config.py.
algorithm: ppo
