"""Finding where two runs part."""
