"""The bits of numerics version 1, as 0.2.0 gave them, and those of version 2 on both engines.

If a test here fails, stored runs would diverge too.

A recorded digest is never edited. That the values are right is tested in tests/numerics and tests/training.
"""

import json
from typing import get_args

import pytest
import torch

from mnistlab.config import schema
from mnistlab.config.groups import options
from mnistlab.numerics.fast import operations
from mnistlab.numerics.general import dispatch
from mnistlab.numerics.general.exact import EXACT
from mnistlab.numerics.general.primitives import DIRECT, PRIMITIVES
from tests.golden import general
from tests.golden.cases import CASES, OPERATIONS, RECORD, REORDERED, RUNS, operation

GOLDEN = json.loads(RECORD.read_bytes())


@pytest.mark.parametrize("name", GOLDEN | CASES)
def test_the_bits_are_the_released_ones(name, request):
    if name.removeprefix("general ") in general.NEW_IN_TORCH_2_16 and torch.__version__ < "2.16":
        pytest.skip("this torch lacks it")
    if name == "general along an axis" and torch.__version__ < "2.12":
        request.applymarker(pytest.mark.xfail(reason="this torch derives cumprod another way", strict=True))
    assert CASES[name]() == GOLDEN[name]


@pytest.mark.parametrize("name", sorted(OPERATIONS.keys() - REORDERED))
def test_version_2_keeps_every_other_order(name):
    assert operation(*OPERATIONS[name], version=2) == GOLDEN[f"operation {name}"]


def test_every_operation_has_a_case(monkeypatch):
    used = set()

    def noting(listed):
        def function(*args, **kwargs):
            used.add(listed.name)
            return listed.function(*args, **kwargs)

        return listed._replace(function=function)

    for spelling, listed in operations.OPERATIONS.items():
        monkeypatch.setitem(operations.OPERATIONS, spelling, noting(listed))
    for name in OPERATIONS:
        CASES[f"operation {name}"]()
    assert used == {listed.name for listed in operations.OPERATIONS.values()}


@pytest.mark.skipif(torch.__version__ < "2.16", reason="this torch lacks some")
def test_every_primitive_has_a_case(monkeypatch):
    used = set()
    for table in (DIRECT, PRIMITIVES):
        for name, function in table.items():
            monkeypatch.setitem(table, name, lambda *a, f=function, **k: used.add(f) or f(*a, **k))
    dispatch._kind.cache_clear()
    try:
        for name in general.CASES:
            CASES[name]()
    finally:
        monkeypatch.undo()
        dispatch._kind.cache_clear()
    unused = {name for name, function in (*DIRECT.items(), *PRIMITIVES.items()) if function not in used}
    # tests/numerics holds the exact ones against torch's bits.
    assert {name.removesuffix("_") for name in unused} <= EXACT


def test_every_optimizer_schedule_transform_and_exchange_has_a_case():
    wanted = [f"{group} {option}" for group in ("optimizer", "schedule") for option in options(group)]
    wanted += [f"transform {name}" for name in schema.Augment.model_fields]
    wanted += [
        f"exchange {name}" for name in get_args(schema.Distributed.model_fields["exchange"].annotation)
    ]
    assert set(wanted) <= set(RUNS)
