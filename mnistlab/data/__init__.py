"""Datasets: from mirrors and users' files to memory-mapped arrays with a digest."""
