"""The native engine: torch's own kernels, in deterministic mode, on the CPU or a GPU."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils import deterministic

from mnistlab.config.schema import Config, Device
from mnistlab.data.batches import Batch
from mnistlab.numerics.layout import LayoutGuard
from mnistlab.numerics.runtime.threads import thread_pool
from mnistlab.training.components import Built
from mnistlab.training.engines.output import Output
from mnistlab.training.objective import TrainingBatch, objective_of, require_tensor
from mnistlab.training.state import State

FILLS = "fill_uninitialized_memory"  # which deterministic mode does at a cost of a pass over each new tensor


def torch_device(device: Device) -> torch.device:
    return torch.device("cuda", device.id) if device.name == "cuda" else torch.device(device.name)


@contextmanager
def _true_float32() -> Iterator[None]:
    """By default cuDNN rounds float32 to TF32's 10 bits. A caller may also have let it time its kernels.

    torch has an older and a newer switch for each, and complains unless they agree.
    """
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    parts: list[Any] = [cudnn.conv, cudnn.rnn, matmul]  # type: ignore[attr-defined]
    before, benchmark = [each.fp32_precision for each in parts], cudnn.benchmark
    cudnn.allow_tf32 = matmul.allow_tf32 = cudnn.benchmark = False
    for each in parts:
        each.fp32_precision = "ieee"
    try:
        yield
    finally:
        cudnn.allow_tf32, matmul.allow_tf32, cudnn.benchmark = (
            before[0] == "tf32",
            before[2] == "tf32",
            benchmark,
        )
        for each, precision in zip(parts, before, strict=True):
            each.fp32_precision = precision


class ModelWithLoss(nn.Module):
    def __init__(self, built: Built) -> None:
        super().__init__()
        self.model, self.loss = built.model, built.loss

    def forward(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return (scores := require_tensor(self.model(images))).detach(), self.loss(scores, labels)


class NativeEngine:
    name: Literal["general", "native"] = "native"

    def __init__(
        self, built: Built, config: Config, threads: int, stack: ExitStack, state: State | None = None
    ) -> None:
        self._built, self._config, self._device = built, config, torch_device(config.device)
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # or cuBLAS is not deterministic
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        torch.set_num_threads(threads)
        torch.set_deterministic_debug_mode("default" if config.numerics == "unrepeatable" else "error")
        stack.callback(setattr, deterministic, FILLS, getattr(deterministic, FILLS))
        setattr(deterministic, FILLS, built.code.legacy)
        stack.enter_context(thread_pool(1))  # torch's threads have the cores
        # TorchScript rewrites a function after some calls, so a resume would differ.
        if not built.code.legacy:
            stack.enter_context(torch.jit.optimized_execution(False))
            stack.enter_context(_true_float32())
        self.state = state or State(built, config, self._device, channels_last=False)
        # A CUDA graph freezes Python's branches, so only mnistlab's own models and losses are captured.
        self._captures = built.is_builtin and config.trainer.graph and self._device.type == "cuda"
        self._graphs: dict[int, Callable[..., Any]] = {}
        self._scale_and_shift: list[Tensor] = []
        self._channels_last = False  # in the latest pass

    def forward(self, batch: Batch, draw: int, learn: bool, channels_last: bool = False) -> Output:
        """With `channels_last` it raises if that layout might change what the model does."""
        images, labels = self._images(batch, channels_last), self._sent(batch.labels)
        self._channels_last = channels_last
        is_guarded = channels_last and not self._built.is_builtin
        is_graphed = learn and self._captures and batch.mixture[0] is None
        dtype = getattr(torch, self._config.precision)
        mixed = torch.autocast(self._device.type, dtype, dtype != torch.float32, cache_enabled=False)
        with (
            torch.set_grad_enabled(learn),
            mixed,
            objective_of(self._built, learn, batch.number) as objective,
        ):
            guard = LayoutGuard(entry.tensor for entry in self.state.parameters) if is_guarded else None
            graph = self._graphed(images, labels) if is_graphed else None
            given = TrainingBatch(self._built, batch, images, labels, self._sent)
            seed = self._built.seed_pass(self._config.seed, draw, learn)
            if self._device.type != "cpu":
                torch.get_device_module(self._device).manual_seed(seed)
            with self._arithmetic(guard):
                if graph:
                    (scores, loss), metrics = graph(images, labels), dict[str, float]()
                else:
                    scores, loss, metrics = objective(given)
        if guard:
            guard.finish()
        if self._captures:  # a graph writes every step's results to one place
            scores, loss = scores.clone(), loss.clone()
        if not learn:
            self.state.take_in()
        return Output(scores.detach(), loss, batch.labels, metrics)

    def backward(self, output: Output, loss_scale: float) -> set[str]:
        assert isinstance(output.raw_loss, Tensor)
        with self._arithmetic():
            (output.raw_loss * loss_scale).backward()
        state, learned = self.state, set()
        for entry in state.parameters:
            if entry.tensor.grad is None:
                state.gradient[entry.span].zero_()
            else:
                self._copy(entry.tensor.grad, state.view(state.gradient, entry))
                learned.add(entry.name)
                entry.tensor.grad = None
        state.take_in()
        return learned

    def _arithmetic(self, guard: LayoutGuard | None = None) -> AbstractContextManager[object]:
        return guard or nullcontext()

    def _copy(self, source: Tensor, target: Tensor) -> Tensor:
        return target.copy_(source)

    def _images(self, batch: Batch, channels_last: bool) -> Tensor:
        if not self._config.device.is_accelerator:
            layout = torch.channels_last if channels_last else torch.contiguous_format
            return self._copy(
                torch.from_numpy(batch.images), torch.empty(batch.images.shape, memory_format=layout)
            )
        pixels = self._sent(batch.pixels())  # a quarter of the size of floats
        if not self._scale_and_shift:
            self._scale_and_shift = [
                self._sent(each).view(pixels.shape[1:]) for each in batch.prepare.scale_and_shift
            ]
        scale, shift = self._scale_and_shift
        return (
            (pixels.float() * scale + shift).permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format)
        )

    def _sent(self, array: Any) -> Tensor:
        """CUDA copies pinned memory without waiting for the steps before."""
        is_cuda = self._device.type == "cuda"
        tensor = torch.tensor(array)
        return (tensor.pin_memory() if is_cuda else tensor).to(self._device, non_blocking=is_cuda)

    def _graphed(self, images: Tensor, labels: Tensor) -> Callable[..., Any]:
        if len(labels) not in self._graphs:
            before = self.state.copy_of_buffers()  # capturing takes a few passes
            examples = images.clone(), labels.clone()
            self._graphs[len(labels)] = torch.cuda.make_graphed_callables(
                ModelWithLoss(self._built), examples
            )
            self.state.load_buffers(before)
        return self._graphs[len(labels)]
