"""Ending a training run on Ctrl-C or SIGTERM without losing a step."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from detectron2.engine import HookBase
from detectron2.utils import comm

_SIGNALS = signal.SIGINT, signal.SIGTERM


class SaveOnInterrupt(HookBase):
    """Defers a signal until the step is over, calls `save` and then lets the signal act.

    A signal to any one process stops them all after the same step. With one process, a second
    signal acts at once. Several processes always wait for the step, since their launcher often
    sends two.
    """

    def __init__(self, save: Callable[[], None]) -> None:
        self._save = save
        self._handlers: dict[signal.Signals, Any] = {}
        self._pending = 0

    def before_train(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._defer) for number in _SIGNALS}

    def after_step(self) -> None:
        if pending := max(comm.all_gather(self._pending)):
            self._save()
            comm.synchronize()  # the launcher ends all processes as soon as one has ended
            self._pending = pending
            self.after_train()

    def after_train(self) -> None:
        self._restore()
        pending, self._pending = self._pending, 0
        if pending:
            signal.raise_signal(pending)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Let signals act at once, during long work that follows a save."""
        holding = bool(self._handlers)
        self.after_train()
        yield
        if holding:
            self.before_train()

    def _defer(self, number: int, _: object) -> None:
        self._pending = number
        if comm.get_world_size() == 1:
            self._restore()

    def _restore(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self._handlers = {}
