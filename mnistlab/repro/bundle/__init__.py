"""Bundles: a run in one zip file that anyone can check."""
