"""Ending a training run on Ctrl-C or SIGTERM without losing a step."""

import signal
import threading
from collections.abc import Callable
from typing import Any

from detectron2.engine import HookBase
from detectron2.utils import comm

_SIGNALS = signal.SIGINT, signal.SIGTERM


class SaveOnInterrupt(HookBase):
    """Holds a signal back until the step is over, calls `save` and then lets the signal act.

    A second signal acts at once. Several processes would have to agree on the step to stop at, so
    they keep the usual behaviour and fall back on their last checkpoint.
    """

    def __init__(self, save: Callable[[], None]) -> None:
        self._save = save
        self._handlers: dict[signal.Signals, Any] = {}
        self._pending: int | None = None

    def before_step(self) -> None:
        if comm.get_world_size() == 1 and threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._hold) for number in _SIGNALS}

    def after_step(self) -> None:
        self._restore()
        if self._pending is not None:
            self._save()
            signal.raise_signal(self._pending)

    def after_train(self) -> None:
        self._restore()

    def _hold(self, number: int, _: object) -> None:
        self._pending = number
        self._restore()

    def _restore(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self._handlers = {}
