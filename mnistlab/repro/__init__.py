"""Replaying runs, judging the outcome, and explaining a difference."""
