"""Running a model's passes. `auto` chooses among the other modules here."""

from mnistlab.training.engines.auto import AutoEngine
from mnistlab.training.engines.output import Output

__all__ = ["AutoEngine", "Output"]
