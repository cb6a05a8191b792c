"""Recording what a user chooses. None of it is imported in a run that chooses nothing."""
