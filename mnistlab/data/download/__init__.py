"""Fetching the built-in datasets from mirrors."""
