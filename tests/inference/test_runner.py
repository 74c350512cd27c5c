import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from mnistlab import InputError, Runner
from mnistlab.inference.runner import Port, RunnerClosed

PATIENCE = 120


def written(folder, graph):
    path = folder / "model.onnx"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {graph}'), path)
    return path


@pytest.fixture
def doubler(tmp_path):
    return written(tmp_path, "twice (float[N] x) => (float[N] y) { y = Add(x, x) }")


def number(value):
    return np.array([value], np.float32)


class Gate:
    """A preprocess that holds each request until it is opened."""

    def __init__(self):
        self.entered, self.opened = threading.Event(), threading.Event()

    def __call__(self, request):
        self.entered.set()
        assert self.opened.wait(PATIENCE)
        return request


def test_the_first_available_device_is_used_and_named(doubler):
    with Runner(doubler, devices=["cann:1", "CPUExecutionProvider", "cpu"]) as runner:
        assert runner.device == "CPUExecutionProvider"
    with pytest.raises(InputError, match="cann: not in this build"):
        Runner(doubler, devices=["cann"])
    with pytest.raises(InputError, match="Did you mean 'cuda'"):
        Runner(doubler, devices=["cpu", "cudda"])


def test_several_inputs_and_outputs_go_by_name(tmp_path):
    graph = (
        "both (float[N] a, float[N] b) => (float[N] sum, bool[N] less) { sum = Add(a, b) less = Less(a, b) }"
    )
    with Runner(written(tmp_path, graph)) as runner:
        assert runner.inputs == [Port("a", "float32", ("N",)), Port("b", "float32", ("N",))]
        assert runner.outputs[1] == Port("less", "bool", ("N",))
        assert runner.run({"a": number(1), "b": number(2)}) == {"sum": 3, "less": True}
        with pytest.raises(InputError, match=r"It takes a float32 \[N\]; b float32 \[N\]"):
            runner.run({"a": np.zeros(1, np.int8), "b": number(2)})


def test_callbacks_apply_and_their_exceptions_reach_the_future(doubler):
    with Runner(doubler, queue_size=1, preprocess=number, postprocess=lambda y: 1 / y.item()) as runner:
        for _ in range(3):  # a failure gives its place back
            assert isinstance(runner.run_async("one").exception(PATIENCE), ValueError)
            assert isinstance(runner.run_async(0).exception(PATIENCE), ZeroDivisionError)
        assert runner.run_async(2).result(PATIENCE) == runner.run(2) == 0.25


def test_a_full_queue_refuses_and_waiting_requests_keep_their_values(doubler):
    with Runner(doubler, workers=1, queue_size=2, preprocess=(gate := Gate())) as runner:
        buffer, futures = number(0), []
        for value in range(3):
            buffer[0] = value
            futures.append(runner.run_async(buffer))
        for timeout in (0, 0.01):
            with pytest.raises(queue.Full, match="2 requests are waiting"):
                runner.run_async(buffer, timeout)
        assert futures.pop().cancel()
        futures.append(runner.run_async(number(5)))
        gate.opened.set()
    assert [future.result(0).item() for future in futures] == [0, 2, 10]


def test_closing_can_cancel_and_leaves_no_thread(doubler):
    runner = Runner(doubler, preprocess=(gate := Gate()))
    started, waiting = runner.run_async(number(1)), runner.run_async(number(2))
    assert gate.entered.wait(PATIENCE)
    waiting.add_done_callback(lambda _: gate.opened.set())
    runner.close(cancel=True)
    runner.close()
    assert (started.result(0), waiting.cancelled()) == (2, True)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("mnistlab-runner")]
    for method in (runner.run, runner.run_async):
        with pytest.raises(RunnerClosed):
            method(number(1))


def test_many_threads_each_get_their_own_answers(doubler):
    def call(caller):
        futures = [runner.run_async(number(value), timeout=None) for value in range(caller, 4000, 8)]
        return [future.result(PATIENCE).item() for future in futures]

    with Runner(doubler, workers=3, queue_size=4) as runner, ThreadPoolExecutor(8) as callers:
        results = list(callers.map(call, range(8)))
    assert results == [[2 * value for value in range(caller, 4000, 8)] for caller in range(8)]


@pytest.mark.parametrize("name", ["workers", "queue_size", "threads"])
def test_counts_below_one_are_refused(doubler, name):
    with pytest.raises(InputError, match=f"{name} is 0"):
        Runner(doubler, **{name: 0})
