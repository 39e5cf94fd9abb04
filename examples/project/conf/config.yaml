defaults:
  - schema  # all of briskrl's keys, so that none needs a +
  - experiment: null  # briskrl's presets
  - algorithm: ppo
  - net: small
  - _self_

hydra:
  searchpath: [pkg://briskrl.conf]

num_frames: 20_000
pole:
  length: 0.75
