"""Reading a model's scores, which may be logits, log-probabilities or probabilities already."""

import numpy as np


def log_totals(scores: np.ndarray) -> np.ndarray:
    """For each row, the logarithm of the sum of its exponentials."""
    scores = scores.astype(np.float64)
    top = scores.max(axis=1, keepdims=True)
    return top + np.log(np.exp(scores - top).sum(axis=1, keepdims=True))


def are_probabilities(scores: np.ndarray) -> bool:
    # A few rows of logits could come near 1 by chance. Many cannot, and may have bfloat16's error.
    margin = 1e-5 if len(scores) < 8 else 1e-2
    return bool(scores.min() >= 0 and np.abs(scores.sum(axis=1, dtype=np.float64) - 1).max() < margin)


def probabilities(scores: np.ndarray) -> np.ndarray:
    return scores.astype(np.float64) if are_probabilities(scores) else np.exp(scores - log_totals(scores))
