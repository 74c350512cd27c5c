"""The one place that chooses an engine, and hands the model over from one to the next."""

import logging
import re
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Literal, NoReturn

import torch

from mnistlab.config.schema import Config
from mnistlab.data.batches import Batch
from mnistlab.errors import InputError, MnistlabError
from mnistlab.numerics import NotPortable
from mnistlab.numerics.fast.profile import Profile
from mnistlab.numerics.fast.watching import Exactness
from mnistlab.numerics.origins import place_in
from mnistlab.numerics.runtime.threads import settle
from mnistlab.training.attributes import Attributes, shown
from mnistlab.training.checkpoints import Snapshot
from mnistlab.training.components import Built, portable_mode
from mnistlab.training.engines.fast import FastEngine
from mnistlab.training.engines.general import GeneralEngine
from mnistlab.training.engines.native import NativeEngine, torch_device
from mnistlab.training.engines.output import Output
from mnistlab.training.state import State
from mnistlab.training.suitability import objection
from mnistlab.training.threads import default_threads

log = logging.getLogger(__name__)

UNTIMED = nullcontext()
NOT_THE_MODELS = (MnistlabError, MemoryError, torch.OutOfMemoryError)


class AutoEngine:
    """Uses the first engine that takes the model: fast, general, native. A legacy run skips the second."""

    _engine: FastEngine | NativeEngine

    def __init__(self, built: Built, config: Config, stack: ExitStack, host_dependences: list[str]) -> None:
        """`host_dependences` grows by each CPU-dependent call of NumPy. It lowers only the guarantee."""
        self.host_dependences = host_dependences
        self.built, self._config, self._stack = built, config, stack
        self.threads = config.device.threads or default_threads()
        self.profile = Profile() if config.run.verbosity else None
        self.native_because = config.native_because
        self.learning: bool | None = None  # the mode that the model was last put in
        self.plain_layout: list[bool] = []  # the modes in which it cannot run channels-last
        self.caveats = list(built.caveats)  # what a legacy run goes on with, to keep its bits
        self.overclaims = False  # whether those make it wrong to call it portable
        self._watcher = built.watcher
        self._is_fresh, self._is_pinned, self._unsaved = True, False, set[str]()
        device = torch_device(config.device)
        built.model.to(device), built.loss.to(device)
        self._attributes = Attributes(built, device)
        if self.native_because:
            self._engine = NativeEngine(built, config, self.threads, stack)
            return
        self._engine = FastEngine(built, config, self.threads, stack, self.profile)
        if built.obstacle:
            self.go_native(built.obstacle)
        elif (config.numerics == "general" or config.step) and not built.code.legacy:
            self.go_general()
        self._notice(built.inexact)

    @property
    def state(self) -> State:
        return self._engine.state

    @property
    def name(self) -> Literal["fast", "general", "native"]:
        return self._engine.name

    @property
    def guarantee(self) -> Literal["portable", "same-setup", "none"]:
        if self._config.numerics == "unrepeatable":
            return "none"
        return "same-setup" if self.native_because or self.host_dependences else "portable"

    def set_mode(self, learn: bool) -> None:
        """A model may override `train`, and compute there."""
        if learn == self.learning:
            return
        self.learning, built = learn, self.built
        if not built.code.legacy:
            built.seed(self._config.seed, "mode", learn)
        if built.overrides_train and not built.code.legacy:
            self._attributes.restore(self._attributes.snapshot())  # as real tensors
        try:
            with self._watcher.active() if self._watcher and not self.native_because else UNTIMED:
                built.model.train(learn), built.loss.train(learn)
        except Exception as error:
            _blame(error)
        self.state.take_in()
        self._notice()

    def forward(self, batch: Batch, draw: int) -> Output:
        """`draw` keys the model's random numbers. A pass that the fast engine declines leaves no trace."""
        if not len(batch.labels):  # a rank's share of a last, small batch
            return Output(torch.zeros(0, 1), torch.zeros(()), batch.labels)
        engine, learn = self._engine, bool(self.learning)
        guarded = isinstance(engine, FastEngine) and not self.built.is_builtin
        undo = self._undoing() if guarded else None
        try:
            output = self._pass(batch, draw)
            if guarded and isinstance(engine, FastEngine):
                engine.require_nothing_kept(self._attributes)
                if engine.inexact and not self.built.code.legacy:
                    raise NotPortable(engine.inexact)
                self._notice(engine.inexact)
        except Exception as error:
            if isinstance(error, NOT_THE_MODELS) or not (undo or isinstance(error, NotPortable)):
                _blame(error)
            if undo:
                undo()
            output = self._take_again(batch, draw, error)
        self._notice()
        if self._is_fresh and learn:
            self._check_first(output)
        return output

    def backward(self, output: Output, loss_scale: float) -> set[str]:
        """Leave the gradients in the state, and name the parameters that have one."""
        if not len(output.labels):
            self.state.gradient.zero_()
            return set()
        try:
            learned = self._engine.backward(output, loss_scale)
        except Exception as error:
            _blame(error)
        self._notice()
        return learned

    def timing(self, label: str) -> AbstractContextManager[None]:
        return self.profile.timing(label) if self.profile else UNTIMED

    def snapshot(self) -> Snapshot:
        """Of the model's attributes."""
        snapshot = self._attributes.snapshot()
        for path in sorted(snapshot.unsaved.keys() - self._unsaved):
            log.warning(
                "%s is %s, which cannot be saved, so a resume starts again from before it was there\n"
                "Keep what changes in numbers, tensors, lists or dicts",
                shown(path),
                snapshot.unsaved[path],
            )
            self._unsaved.add(path)
        return snapshot

    def restore(self, snapshot: Snapshot) -> None:
        self._attributes.restore(snapshot, standins=isinstance(self._engine, FastEngine))

    def pin(self) -> None:
        """Allow no further hand-over."""
        self._is_pinned = True

    def go_general(self) -> None:
        if isinstance(self._engine, FastEngine):
            self._hand_over("what only the general engine can do")

    def go_native(self, reason: str) -> None:
        """Carry on from the present state with torch's kernels."""
        if not self.native_because:
            self._hand_over(reason, native=True)
            self._own_up()

    def _undoing(self) -> Callable[[], None]:
        """A way back to the model as it is now, for a pass that changes no parameter."""
        attributes, buffers = self._attributes.snapshot(), self.state.copy_of_buffers()

        def undo() -> None:
            self._attributes.restore(attributes)
            self.state.load_buffers(buffers)
            self.built.model.zero_grad()  # a pass may call backward itself

        return undo

    def _pass(self, batch: Batch, draw: int) -> Output:
        """On real tensors it is channels-last, until the model shows that it needs torch's usual layout."""
        engine, learn, built = self._engine, bool(self.learning), self.built
        is_plain = built.code.legacy or self._config.device.is_accelerator or learn in self.plain_layout
        if isinstance(engine, FastEngine) or is_plain:
            return engine.forward(batch, draw, learn)
        if built.is_builtin:
            return engine.forward(batch, draw, learn, channels_last=True)
        undo = self._undoing()
        try:
            return engine.forward(batch, draw, learn, channels_last=True)
        except NOT_THE_MODELS:
            raise
        except Exception as error:
            log.debug("the model is not run channels-last: %r%s", error, _place(error))
        undo()
        if self._config.parts == 1:  # a rank's bits may not depend on which passes it has seen
            self.plain_layout.append(learn)
        return engine.forward(batch, draw, learn)

    def _take_again(self, batch: Batch, draw: int, failure: Exception) -> Output:
        """If torch fails too, the fault is the model's. For the same line, our message is plainer."""
        reason = str(failure).strip()
        if not isinstance(failure, NotPortable):
            reason = f"the code{_place(failure)} ({reason:.80})"
        log.debug("the fast engine declines %s", reason)
        self._hand_over(reason, native=self.built.code.legacy)
        try:
            output = self._pass(batch, draw)
        except Exception as error:
            is_ours = isinstance(failure, ValueError) and _place(failure) == _place(error)
            _blame(failure if is_ours else error)
        if self.native_because:
            self._own_up()
        return output

    def _hand_over(self, reason: str, native: bool = False) -> None:
        if self._is_pinned:
            advice = "numerics=native" if native else "numerics=general or, failing that, numerics=native"
            raise InputError(
                f"ranks cannot change engines mid-run, and the model has come to {reason}\nUse {advice}"
            )
        settle()  # a declined pass may have left the batch's images in the queue
        before, parts = self.state, (self.built, self._config, self.threads, self._stack)
        tensors = before.tensors()
        if native:
            self.native_because = reason
            # The general engine may be in the middle of a step, and its state has the right layout.
            self._engine = NativeEngine(*parts, before if isinstance(self._engine, GeneralEngine) else None)
        else:
            self._watcher = mode = self._watcher or portable_mode()
            assert not isinstance(mode, Exactness)
            mode.timing = self.profile.timing if self.profile else None
            self._engine = GeneralEngine(*parts, mode)
        if self.state is not before:
            self.state.load(tensors)
            self.restore(self._attributes.snapshot())  # as real tensors

    def _own_up(self) -> None:
        reason = f"{self.native_because} has no portable form"
        if self._config.numerics != "auto":
            raise InputError(
                f"numerics={self._config.numerics} cannot run this model: {reason}\nUse numerics=auto"
            )
        log.warning(
            "%s, so this run is native: it repeats on the same setup only\n"
            "To stay portable, write it with other operations, or load its result from a file",
            reason,
        )

    def _notice(self, origin: str | None = None) -> None:
        """Act on any result of torch's own arithmetic that the model has come to use."""
        if not (origin := origin or (self._watcher.obstacle if self._watcher else None)):
            return
        if not self.built.code.legacy:
            self.go_native(origin)
        elif not (self.native_because or self.overclaims):
            self.overclaims = True
            self.caveats.append(f"it is not portable, whatever it says, because of {origin}")

    def _check_first(self, output: Output) -> None:
        self._is_fresh = False
        self.snapshot()  # to say at once what cannot be saved
        if reason := objection(self.built, self._config, output.scores):
            if not self.built.code.legacy:
                raise InputError(reason)
            self.caveats.append(reason.splitlines()[0])


def _blame(error: Exception) -> NoReturn:
    if isinstance(error, NOT_THE_MODELS):
        raise error
    if lacking := re.match(r"(.+) does not have a deterministic implementation", str(error)):
        raise InputError(
            f"torch cannot run {lacking[1]}{_place(error)} on this device with the same result each time\n"
            "Train on the CPU with numerics=auto, or add numerics=unrepeatable, which guarantees nothing"
        ) from error
    raise InputError(f"the model failed{_place(error)}: {error}") from error


def _place(error: BaseException) -> str:
    return place_in(traceback.extract_tb(error.__traceback__))
