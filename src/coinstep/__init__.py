"""PyTorch optimizers that need no learning rate, with fused steps."""
