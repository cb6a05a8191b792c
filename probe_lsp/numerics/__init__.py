"""Work on tensors."""
