"""Portable arithmetic for each thread of a script's process, and the switch to torch's own kernels."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from mnistlab.numerics import dispatch_key
from mnistlab.numerics.general import ambient, updates
from mnistlab.numerics.general.dispatch import OTHER_ROUNDING
from mnistlab.numerics.origins import place_in
from mnistlab.numerics.runtime.threads import standard_rounding
from mnistlab.scripts.layout import ChannelsLast
from mnistlab.scripts.patching import Wrapper, wrap_function


class TorchInstrumentation:
    def __init__(
        self, threads: int, on_child_fallback: Callable[[str], None], is_child: bool, keep_samplers: bool
    ) -> None:
        """`on_child_fallback` is called in a child process with an operation that has no portable form.

        With `keep_samplers`, a seed gives the same random numbers after the switch to torch's kernels.
        """
        self.fallback_reason: str | None = None  # the first such operation in the main process
        self._threads, self._on_child_fallback = threads, on_child_fallback
        self._is_child, self._keep_samplers = is_child, keep_samplers
        self._script_sets_threads = self._is_native = False
        self._channels_last: ChannelsLast | None = None
        wrap_function(sys.modules["torch.optim.adam"], "_single_tensor_adam", updates.adam_in_one_pass)
        self._arithmetic = ExitStack()
        self._arithmetic.enter_context(ambient.on_threads(threads, self.record_fallback))
        wrap_function(torch.nn.Conv2d, "__init__", self._on_convolution)
        wrap_function(_BaseDataLoaderIter, "__next__", self._on_batch)
        wrap_function(torch, "set_num_threads", self._on_set_threads)
        wrap_function(torch, "compile", self._on_compile)
        wrap_function(threading.Thread, "start", self._on_thread)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def record_fallback(self, reason: str) -> None:
        if self._is_child:
            self._on_child_fallback(f"{reason}, in another process")
        else:
            self.fallback_reason = self.fallback_reason or reason

    def _switch_to_native(self) -> None:
        """With nothing left to guarantee, torch's own kernels and threads do the rest."""
        if self._is_native:
            return
        self._is_native = True
        self._stop_channels_last()
        if self._keep_samplers:
            ambient.keep_samplers_portable()
        dispatch_key.switch_off(keep_high_key=self._keep_samplers)
        torch._C._set_mkldnn_enabled(True)
        torch.backends.cuda.enable_flash_sdp(True)
        if not self._script_sets_threads:
            torch.set_num_threads(self._threads)

    def _after_fork(self) -> None:
        self._is_child = True
        self._stop_channels_last()

    def _stop_channels_last(self) -> None:
        if self._channels_last:
            self._channels_last.stop()

    def on_step_end(self) -> None:
        """Here no mode of the script's own is likely to be active, nor is any of its code half run."""
        if not standard_rounding():
            self.record_fallback(OTHER_ROUNDING)
        if self.fallback_reason:
            self._switch_to_native()
        elif self._channels_last and threading.current_thread() is threading.main_thread():
            self._channels_last.start()

    def _on_convolution(self, original: Wrapper, *args: Any, **kwargs: Any) -> None:
        self._channels_last = self._channels_last or ChannelsLast()
        original(*args, **kwargs)

    def _on_batch(self, original: Wrapper, batches: object) -> Any:
        with self._channels_last.paused() if self._channels_last else nullcontext():
            return original(batches)

    def close(self) -> None:
        self._stop_channels_last()
        self._arithmetic.close()

    def _on_set_threads(self, original: Wrapper, count: int) -> None:
        self._script_sets_threads = True
        original(count)

    def _on_compile(self, original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        if args and args[0] is not None and not kwargs.get("disable") and (call_site := place_in()):
            self.record_fallback(f"torch.compile{call_site}")
            self._switch_to_native()
        return original(*args, **kwargs)

    def _on_thread(self, start: Wrapper, thread: threading.Thread) -> None:
        is_native = self._is_native

        def run(original: Wrapper) -> None:
            with ambient.in_this_thread(self.record_fallback):
                if is_native:
                    dispatch_key.switch_off(keep_high_key=True)
                original()

        if self._keep_samplers or not is_native:
            wrap_function(thread, "run", run)
        start(thread)
