"""The fast engine's arithmetic: tensors without data, a tape, and fused operations."""
