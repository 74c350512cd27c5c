import numpy as np
import pytest

from mnistlab.numerics.kernels import formulas, strided
from mnistlab.numerics.runtime import buffers, work_queue
from mnistlab.numerics.runtime.threads import queueing, settle, thread_pool


def filled(count, value):
    memory = buffers.allocate(count)
    memory.fill(value)
    return memory


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_queued_launches_run_in_order_and_keep_their_memory(threads, request):
    """Each sum needs the one before it, whose array nothing but the queue holds."""
    buffers.reuse(True)
    request.addfinalizer(lambda: buffers.reuse(False))
    ones, launches = filled(5 * strided.SPAN + 3, 1), 20 * work_queue.DEPTH + 1
    with thread_pool(threads), queueing():
        total = ones
        for _ in range(launches):
            total = strided.apply(formulas.add, total, ones)
    assert np.unique(total).tolist() == [launches + 1]


def test_one_thread_runs_nothing_until_it_must():
    """So the other tests fail every time if a `settle` is missing."""
    memory = filled(8, 1)
    with thread_pool(1), queueing():
        strided.clear(memory)
        assert memory.all()
        settle()
        assert not memory.any()


def test_an_exception_leaves_no_launch_behind():
    memory = filled(8, 1)
    with thread_pool(2), pytest.raises(KeyError), queueing():
        strided.clear(memory)
        raise KeyError
    assert not memory.any()
