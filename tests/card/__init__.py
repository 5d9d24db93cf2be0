"""What `make gpu` checks on a card. Without one, the same checks run on the stand-in for an accelerator."""
