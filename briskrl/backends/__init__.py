"""The two ways to act and to compute gradients: PyTorch and fused kernels."""
