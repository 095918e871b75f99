"""Deferring termination signals until a checkpoint is written."""

import os
import signal
import threading
from typing import Any, Self

# A shell starts background commands with SIGINT ignored, and `kill -INT` should still stop their training.
_TERMINATING_HANDLERS = (signal.SIG_DFL, signal.SIG_IGN, signal.default_int_handler)


class Interrupted(KeyboardInterrupt):
    """Training received a termination signal, and has written a checkpoint."""


class DeferredSignals:
    """A context manager that records the first SIGTERM, SIGINT or scheduler signal instead of handling it.

    A repeated signal is delivered to the previous handler immediately. A handler that the application installed,
    such as submitit's, still receives its signal: after the checkpoint, from `forward_to_handlers`.
    """

    def __init__(self) -> None:
        self._previous_handlers: dict[int, Any] = {}
        self._pending_signals: list[int] = []

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            scheduler_signal = signal.Signals["SIG" + os.environ.get("SUBMITIT_PREEMPT_SIGNAL", "USR2")]
            signal_numbers = {signal.SIGTERM, signal.SIGINT}
            signal_numbers |= {scheduler_signal} if callable(signal.getsignal(scheduler_signal)) else set()
            for signal_number in signal_numbers:
                if signal.getsignal(signal_number) is not None:  # None is a handler that Python cannot restore.
                    self._previous_handlers[signal_number] = signal.signal(signal_number, self._record_signal)
        return self

    def __exit__(self, exception_type: type | None, *exception_info: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)
        # Signals that are still pending arrived after the last compiled call.
        for signal_number in self._pending_signals if exception_type is None else ():
            signal.raise_signal(signal_number)

    def _record_signal(self, signal_number: int, _frame: object) -> None:
        self._pending_signals.append(signal_number)
        signal.signal(signal_number, self._previous_handlers[signal_number])

    @property
    def is_pending(self) -> bool:
        """Whether a signal has been received and not forwarded."""
        return bool(self._pending_signals)

    @property
    def should_stop(self) -> bool:
        """Whether a pending signal would have terminated the process."""
        return any(
            self._previous_handlers[signal_number] in _TERMINATING_HANDLERS for signal_number in self._pending_signals
        )

    def forward_to_handlers(self) -> None:
        """Calls the application's handler for each pending signal. If it returns, that signal is deferred again."""
        for signal_number in list(self._pending_signals):
            if (handler := self._previous_handlers[signal_number]) not in _TERMINATING_HANDLERS:
                self._pending_signals.remove(signal_number)
                handler(signal_number, None)
                signal.signal(signal_number, self._record_signal)
