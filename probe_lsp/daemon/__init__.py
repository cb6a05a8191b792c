"""Working beside the training process: finding and hooking processes, and watching dump directories."""
