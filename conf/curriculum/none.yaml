# @package _global_
curriculum:
  kind: none
