# @package _global_
curriculum:
  kind: staged
