"""The machine code that plays a tape. Workers import this package, so it must not import torch."""
