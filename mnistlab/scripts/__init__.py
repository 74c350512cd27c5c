"""Running a user's own script unchanged, and watching what it reads, writes and learns."""
