"""The record of a run: its folder, receipt, sources and verdict, and how far it is trusted."""
