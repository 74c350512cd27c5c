"""How many threads a run takes unless it is told."""

import loky
import torch

MOST = 8  # small models have too little work in a step for more


def default_threads() -> int:
    """torch counts the machine's cores, and loky those that a container may use."""
    return min(torch.get_num_threads(), loky.cpu_count(), MOST)


def other_than(avoided: int | None, threads: int) -> int:
    """For a replay, which proves more on another count than the run's."""
    return threads + (threads == avoided)
