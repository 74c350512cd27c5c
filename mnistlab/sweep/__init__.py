"""Many runs from one command: expanding the grid, launching its trials, and summing them up."""
