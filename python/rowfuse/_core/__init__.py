"""What the operations share: one way to the kernels, and one into autograd."""
