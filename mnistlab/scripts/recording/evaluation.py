"""Digesting what a script's models compute outside its training steps."""

import os
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mnistlab.records.receipt import Evaluation
from mnistlab.scripts.learning import hash_tensors
from mnistlab.scripts.patching import Wrapper, wrap_function
from mnistlab.scripts.path_classifier import PathClassifier, format_call_site


def _iterate_tensors(value: Any) -> Iterator[Tensor]:
    """Yield the dense tensors with data in nested lists, tuples and mappings."""
    if type(value) in (Tensor, nn.Parameter):
        if value.layout == torch.strided and not (value.is_meta or value.is_nested):
            yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iterate_tensors(item)


class _CallState(threading.local):
    is_inside_module = False


class EvaluationRecorder:
    """Hashes the output of each outermost call of a module that has parameters, by the user's call site.

    A call in training mode whose output requires a gradient is dropped if a backward pass follows, as the
    step's digest covers it. A site's digest depends only on its set of distinct outputs, so a loop that
    repeats one call until a deadline gives the same digest on any machine.
    """

    def __init__(self, classifier: PathClassifier) -> None:
        self._classifier, self._process_id, self._state = classifier, os.getpid(), _CallState()
        self._hashes = defaultdict[str, set[int]](set)
        self._pending: list[tuple[str, int]] = []
        wrap_function(torch.autograd, "backward", self._on_backward)
        call_module, state = nn.Module.__call__, self._state

        def call_and_record(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or state.is_inside_module:
                return call_module(module, *args, **kwargs)
            state.is_inside_module = True
            try:
                output = call_module(module, *args, **kwargs)
            finally:
                state.is_inside_module = False
            self._record_output(module, output)
            return output

        nn.Module.__call__ = call_and_record  # type: ignore[method-assign]

    def _on_backward(self, original: Wrapper, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self._pending.clear()

    def _record_output(self, module: nn.Module, output: Any) -> None:
        is_symbolic = torch._C._is_tracing() or torch._C._are_functorch_transforms_active()
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        is_recomputation = torch._C._current_graph_task_id() >= 0
        if is_symbolic or is_capturing or is_recomputation or torch._C._len_torch_dispatch_stack():
            return
        if os.getpid() != self._process_id or next(module.parameters(), None) is None:
            return
        with torch._C.DisableTorchFunction():
            tensors = list(_iterate_tensors(output))
            may_train = module.training and any(tensor.requires_grad for tensor in tensors)
            if not tensors or (may_train and not tensors[0].is_cpu):  # which would wait for the GPU
                return
            output_hash = hash_tensors(tensors)
        frame = self._classifier.find_user_frame(sys._getframe())
        call_site = format_call_site(frame) if frame else "a library's thread"
        if may_train:
            self._pending.append((call_site, output_hash))
        else:
            self._hashes[call_site].add(output_hash)

    def get_evaluations(self) -> list[Evaluation]:
        for call_site, output_hash in self._pending:
            self._hashes[call_site].add(output_hash)
        return [
            Evaluation(
                call_site=call_site, output_count=len(hashes), digest=f"{sum(hashes) % (1 << 64):016x}"
            )
            for call_site, hashes in sorted(self._hashes.items())
        ]
