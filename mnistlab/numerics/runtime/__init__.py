"""What every kernel stands on: the compiler, vector registers, memory and threads."""
