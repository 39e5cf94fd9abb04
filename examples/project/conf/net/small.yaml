width: 32
depth: 2
