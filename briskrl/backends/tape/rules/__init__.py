"""How each ATen operation is done with the kernels. One that has no rule here is left to PyTorch.

A rule is a function named as the operation, less any underscores at its ends. It takes the
operation's arguments, with views for tensors, and returns its results in any layout. All but the
pointwise ones first get a view of zeros in the shape of the first result.
"""
