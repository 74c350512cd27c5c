"""Confining a replay: a copy-on-write view, or else a write barrier with Python-level redirection."""
