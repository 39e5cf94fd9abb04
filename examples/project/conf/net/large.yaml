width: 128
depth: 3
layer_norm: true  # one of briskrl's keys
