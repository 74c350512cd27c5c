"""Recording what a script reads, writes and computes, so that a replay can restore and compare it."""
