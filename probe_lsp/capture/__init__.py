"""What runs inside the training process. docs/how-it-works.md is the map."""
