"""Threads for work whose first half someone is waiting for, and whose second half can wait."""

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Self, TypeAlias

Rest: TypeAlias = Callable[[], None]
Step: TypeAlias = Callable[[], Rest]
"""Does the urgent half, and returns the other."""


class Crew:
    """The caller is one of the threads. It leaves second halves to the others, so that they have
    work while it computes the next steps. A few at most wait, which bounds the memory."""

    def __init__(self, threads: int) -> None:
        self._steps: deque[Step] = deque()
        self._backlog: deque[Rest] = deque()
        self._longest_backlog = 3 * (threads - 1)
        self._unfinished_steps = 0
        self._closing = False
        self._failure: BaseException | None = None
        self._lock = threading.Lock()
        self._work_came = threading.Condition(self._lock)
        self._steps_done = threading.Condition(self._lock)
        # The context carries NumPy's error state.
        self._helpers = [
            threading.Thread(target=contextvars.copy_context().run, args=[self._help])
            for _ in range(threads - 1)
        ]

    def __enter__(self) -> Self:
        for helper in self._helpers:
            helper.start()
        return self

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        """Finish the backlog, unless something has failed."""
        with self._lock:
            self._failure = self._failure or failure
            self._closing = True
            self._work_came.notify_all()
        self._help()
        for helper in self._helpers:
            helper.join()
        if self._failure and not failure:
            raise self._failure

    def run(self, steps: Sequence[Step]) -> None:
        """Returns once every first half is done."""
        with self._lock:
            self._steps += steps
            self._unfinished_steps += len(steps)
            self._work_came.notify(len(steps) - 1)
        while step := self._next_step():
            rest = self._first_half(step)
            if not self._postpone(rest):
                rest()
        with self._lock:
            self._steps_done.wait_for(lambda: not self._unfinished_steps or self._failure)
        if self._failure:
            raise self._failure

    def _next_step(self) -> Step | None:
        with self._lock:
            return self._steps.popleft() if self._steps and not self._failure else None

    def _first_half(self, step: Step) -> Rest:
        rest = step()
        with self._lock:
            self._unfinished_steps -= 1
            if not self._unfinished_steps:
                self._steps_done.notify()
        return rest

    def _postpone(self, rest: Rest) -> bool:
        with self._lock:
            if len(self._backlog) >= self._longest_backlog:
                return False
            self._backlog.append(rest)
            self._work_came.notify()
            return True

    def _next_work(self) -> Rest | None:
        with self._lock:
            self._work_came.wait_for(lambda: self._steps or self._backlog or self._closing)
            if self._failure:
                return None
            # A full backlog would make the caller do second halves, and so hold everyone up.
            if self._backlog and (not self._steps or len(self._backlog) == self._longest_backlog):
                return self._backlog.popleft()
            if not self._steps:
                return None
            step = self._steps.popleft()
        return self._first_half(step)

    def _help(self) -> None:
        try:
            while rest := self._next_work():
                rest()
        except BaseException as failure:
            with self._lock:
                self._failure = self._failure or failure
                self._steps_done.notify()
