"""The backend "byteps" of torch.distributed."""
