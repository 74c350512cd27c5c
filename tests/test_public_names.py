"""The documented functions, which `mnistlab` imports on first use."""

import subprocess
import sys

import pytest

CHECK = """
import mnistlab
from mnistlab.report import drawing

for name in set(dir(mnistlab)) - {"__version__"}:
    assert callable(getattr(mnistlab, name)), name
from mnistlab import bundle, report

assert (report.__name__, bundle.__name__) == ("report", "bundle")
"""


@pytest.mark.parametrize(
    "first", ["import mnistlab.report.page, mnistlab.repro.bundle.pack", "from mnistlab import report"]
)
def test_no_subpackage_hides_a_function_of_its_name(first):
    subprocess.run([sys.executable, "-c", first + CHECK], check=True)
