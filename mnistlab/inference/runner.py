"""Running an ONNX model for many callers: blocking, or through a bounded queue."""

import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np

from mnistlab.arguments import checked
from mnistlab.errors import InputError, MnistlabError
from mnistlab.inference.session import open_model

NUMPY_NAMES = {"float": "float32", "double": "float64"}


class QueueFull(MnistlabError, queue.Full):
    """The request was not accepted."""


class RunnerClosed(MnistlabError, RuntimeError):
    def __init__(self) -> None:
        super().__init__("the runner is closed\nOpen a new Runner")


@dataclass(frozen=True)
class Port:
    """One input or output. An axis of any length has a name or None in place of a number."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...]

    @classmethod
    def of(cls, node: Any) -> Self:
        element = node.type.removeprefix("tensor(").removesuffix(")")
        return cls(node.name, NUMPY_NAMES.get(element, element), tuple(node.shape))

    def __str__(self) -> str:
        return f"{self.name} {self.dtype} [{', '.join(map(str, self.shape))}]"


class Runner:
    """Any ONNX model, on the first of `devices` that can run it. Every method is thread-safe.

    A request is an array, or a dict of arrays by input name. Its result is an array, or a dict by name
    if the model has several outputs. `preprocess` makes the request from what the caller passed, and
    `postprocess` makes what the caller gets from the result. `threads` is how many share one request.
    """

    @checked
    def __init__(
        self,
        path: str | PathLike[str],
        devices: Sequence[str] = ("cpu",),
        workers: int = 1,
        queue_size: int = 64,
        *,
        threads: int | None = None,
        preprocess: Callable[[Any], Any] | None = None,
        postprocess: Callable[[Any], Any] | None = None,
    ) -> None:
        for name, count in {"workers": workers, "queue_size": queue_size, "threads": threads}.items():
            if count is not None and count < 1:
                raise InputError(f"{name} is {count}\nUse 1 or more")
        session, self.device = open_model(
            Path(path), [devices] if isinstance(devices, str) else devices, threads
        )
        self.inputs = [Port.of(node) for node in session.get_inputs()]
        self.outputs = [Port.of(node) for node in session.get_outputs()]
        self.metadata: dict[str, str] = session.get_modelmeta().custom_metadata_map
        self.workers, self.queue_size = workers, queue_size
        self._session, self._preprocess, self._postprocess = session, preprocess, postprocess
        self._places = threading.Semaphore(workers + queue_size)
        self._pool = ThreadPoolExecutor(workers, "mnistlab-runner")

    def run(self, request: Any) -> Any:
        """Answer on the caller's thread, without queueing."""
        if (session := self._session) is None:
            raise RunnerClosed
        feed = self._preprocess(request) if self._preprocess else request
        if not isinstance(feed, Mapping):
            feed = {self.inputs[0].name: feed}
        try:
            arrays = session.run(None, feed)
        except Exception as error:  # ONNX Runtime's errors have no common base
            cause = " ".join(str(error).split())
            raise InputError(
                f"the model failed: {cause}\nIt takes {'; '.join(map(str, self.inputs))}"
            ) from error
        named = {port.name: array for port, array in zip(self.outputs, arrays, strict=True)}
        result = named if len(arrays) > 1 else arrays[0]
        return self._postprocess(result) if self._postprocess else result

    def run_async(self, request: Any, timeout: float | None = 0) -> Future[Any]:
        """Queue a request. Wait up to `timeout` seconds for room, or without end if it is None."""
        request = _snapshot(request)
        if not self._places.acquire(timeout=timeout):
            raise QueueFull(
                f"the queue is full: {self.queue_size} requests are waiting\n"
                "Try again later, pass timeout=SECONDS to wait for room, or raise queue_size"
            )
        try:
            future = self._pool.submit(self._serve, request)
        except RuntimeError as error:
            self._places.release()
            raise RunnerClosed from error
        future.add_done_callback(self._release_if_cancelled)
        return future

    def _serve(self, request: Any) -> Any:
        try:
            return self.run(request)
        finally:
            self._places.release()  # before the future ends, so whoever waited for it finds room

    def _release_if_cancelled(self, future: Future[Any]) -> None:
        if future.cancelled():
            self._places.release()

    def close(self, cancel: bool = False) -> None:
        """Finish the accepted requests, or cancel those not yet started, and free the model."""
        self._pool.shutdown(cancel_futures=cancel)
        self._session = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self.close(cancel=failure is not None)


def _snapshot(request: Any) -> Any:
    """The caller may refill its buffers while the request waits."""
    if type(request) is dict:
        return {name: _snapshot(value) for name, value in request.items()}
    return request.copy() if isinstance(request, np.ndarray) else request
