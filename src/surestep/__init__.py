"""Everything between the loss and the new weights in PyTorch training."""
