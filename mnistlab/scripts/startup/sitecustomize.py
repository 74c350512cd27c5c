"""Python imports this at the start of each process that a script launches: see `subprocess_init`."""

import os
import sys
from importlib import import_module


def initialize_process() -> None:
    directory = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != directory]
    this_module = sys.modules.pop(__name__)
    try:
        import_module(__name__)  # the one that this file hides, if there is one
    except ModuleNotFoundError:
        sys.modules[__name__] = this_module
    if os.environ.get("MNISTLAB_SCRIPT_PREFIX") == sys.prefix:  # another interpreter has no mnistlab
        import_module("mnistlab.scripts.instrumentation").instrument_child_process()


initialize_process()
