"""The collectives on PyTorch's tensors. They know nothing of training."""
