# @package _global_
curriculum:
  kind: adaptive
