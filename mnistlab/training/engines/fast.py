"""The fast engine: the model's forward runs on tensors without data, over portable operations and a tape."""

from contextlib import ExitStack, nullcontext
from typing import Final

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.module import register_module_buffer_registration_hook

from mnistlab.config.schema import Config
from mnistlab.data.batches import Batch
from mnistlab.errors import InputError
from mnistlab.numerics import NotPortable
from mnistlab.numerics.fast import tape
from mnistlab.numerics.fast.guard import Guard
from mnistlab.numerics.fast.profile import Profile
from mnistlab.numerics.fast.routing import Router, Standin, node_of, standin
from mnistlab.numerics.kernels.strided import copy
from mnistlab.numerics.runtime import buffers
from mnistlab.numerics.runtime.buffers import Array
from mnistlab.numerics.runtime.jit import Ints
from mnistlab.numerics.runtime.threads import queueing, standard_rounding, thread_pool
from mnistlab.numerics.streams import Stream
from mnistlab.training.attributes import VIEW, Attributes
from mnistlab.training.components import Built
from mnistlab.training.engines.output import Output
from mnistlab.training.engines.replay import Replay
from mnistlab.training.objective import TrainingBatch, require_tensor
from mnistlab.training.state import State


class FastEngine:
    name: Final = "fast"

    def __init__(
        self, built: Built, config: Config, threads: int, stack: ExitStack, profile: Profile | None
    ) -> None:
        self._built, self._config, self._profile = built, config, profile
        stack.callback(buffers.reuse, False)
        stack.enter_context(thread_pool(threads))
        stack.enter_context(np.errstate(all="ignore"))  # the trainer reports a loss that is not finite
        stack.enter_context(register_module_buffer_registration_hook(_refuse_standin))
        self.state = state = State(built, config, torch.device("cpu"), channels_last=True)
        # The origin of a constant in the last pass that may depend on the CPU.
        self.inexact: str | None = None
        self._leaves: dict[int, tape.Node] = {}
        self._parameters: list[tuple[str, Tensor, tape.Node, Array]] = []
        for name, tensor, span in state.entries:
            self._leaves[id(tensor)] = leaf = tape.Node(
                buffers.shaped(state.memory[span], tuple(tensor.shape))
            )
            if name not in state.buffers:
                self._parameters.append((name, tensor, leaf, state.gradient_memory[span]))
        self._mode: tuple[bool, int] | None = None
        self._viewed_state = False
        self._replays: dict[int, Replay | None] = {}  # by batch size; None if it cannot be replayed
        self._replaying: Replay | None = None  # in the step under way
        self._recording: Replay | None = None

    def forward(self, batch: Batch, draw: int, learn: bool) -> Output:
        built, graph, size = self._built, self._config.trainer.graph, len(batch.labels)
        if not standard_rounding():
            raise NotPortable("a library has switched on flush-to-zero or another rounding mode")
        if self._mode != (learn, size):  # other shapes need other buffers
            self._mode = (learn, size)
            buffers.reuse(graph)
        self._replaying = self._recording = None
        with queueing(not self._profile, leave_running=True):
            if learn and (replay := self._replays.get(size)) and (output := replay.again(batch)):
                self._replaying = replay
                return output
            may_repeat = learn and graph and built.is_builtin and batch.mixture[0] is None
            if not may_repeat or self._profile or size in self._replays:
                return Output(
                    *self._trace(batch, batch.images, batch.labels.copy(), draw, learn), batch.labels
                )
            self._recording = replay = Replay.like(batch)
            replay.take(batch)
            with replay.forward.recording():
                return Output(*self._trace(batch, replay.images, replay.labels, draw, learn), batch.labels)

    def _trace(
        self, batch: Batch, images: Array, labels: Ints, draw: int, learn: bool
    ) -> tuple[tape.Node, tape.Node]:
        """Run the model's own code, for its scores and its loss."""
        built, config = self._built, self._config
        for _, tensor, leaf, home in self._parameters:
            leaf.learns, leaf.home = learn and tensor.requires_grad, home
        if not built.is_builtin:
            built.seed_pass(config.seed, draw, learn)
        stream = Stream(config.seed, "dropout" if learn else "evaluation", draw)
        target = torch.from_numpy(labels)
        leaves = self._leaves | {id(target): labels} if self._recording else self._leaves
        with torch.set_grad_enabled(learn):
            router = Router(leaves, stream, built.code.numerics_version, config.trainer.graph, self._profile)
            guard = None if built.is_builtin else Guard(router, built.code.legacy)
            given = TrainingBatch(built, batch, standin(tape.Node(images)), target, torch.from_numpy)
            with guard or router:
                loss = given.loss(scores := require_tensor(built.model(given.images)))
        if guard:
            self.inexact, self._viewed_state = guard.inexact, bool(guard.views)
        if not (isinstance(scores, Standin) and isinstance(loss, Standin)):
            raise NotPortable("a result that does not come from the input")
        scores_node, loss_node = node_of(scores), node_of(loss)
        if self._recording and loss_node.recipe and not (stream.is_used or router.went_outside):
            self._recording.results = scores_node.promised, loss_node.recipe
        return scores_node, loss_node

    def require_nothing_kept(self, attributes: Attributes) -> None:
        """Nothing that would act after the pass, unseen."""
        if any(
            tensor._backward_hooks or tensor._post_accumulate_grad_hooks for _, tensor, *_ in self._parameters
        ):
            raise NotPortable("a hook on a parameter's gradient")
        if self._viewed_state and VIEW in attributes.snapshot().unsaved.values():
            raise NotPortable(f"keeping {VIEW} from one step to the next")

    def backward(self, output: Output, loss_scale: float) -> set[str]:
        recording = self._recording
        with queueing(not self._profile):
            if self._replaying:
                self._replaying.backward.again()
                learned = {name for name, *_ in self._parameters}
            else:
                with recording.backward.recording() if recording else nullcontext():
                    learned = self._differentiate(output)
            _ = output.scores, output.loss  # before the update or the next replay changes what they read
        if recording:
            is_sound = recording.is_sound and len(learned) == len(self._parameters)
            self._replays[len(output.labels)] = recording if is_sound else None
        self._recording = None
        return learned

    def _differentiate(self, output: Output) -> set[str]:
        assert isinstance(output.raw_loss, tape.Node)
        gradients = tape.differentiate(
            output.raw_loss, self._profile.backward if self._profile else tape.propagate
        )
        learned = set()
        for name, _, leaf, home in self._parameters:
            if leaf.birth not in gradients:
                home.fill(0)
                continue
            learned.add(name)
            if not np.may_share_memory(gradient := gradients[leaf.birth], home):
                copy(gradient, buffers.shaped(home, leaf.shape))
        if len(gradients) > len(learned):
            raise InputError(
                "the loss depends on a tensor that the model kept from an earlier step, with its gradient\n"
                "Keep it as tensor.detach()"
            )
        return learned


def _refuse_standin(_module: object, name: str, value: object) -> None:
    if isinstance(value, Standin):
        raise NotPortable(f"assigning to the buffer {name}")
