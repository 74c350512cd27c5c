"""Compiled loops over flat float32 memory. They know nothing of torch or of gradients."""
