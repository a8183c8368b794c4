"""The interface that every algorithm implements, in Python and in Lua."""

from abc import ABC, abstractmethod
from typing import ClassVar

from ratelab.rules import Window


class AlgorithmCounter(ABC):
    """The state of one counter. Times are integer microseconds, so the Python and Lua results are identical."""

    __slots__ = ("expires_at",)
    expires_at: int  # after this time, the state is equivalent to that of a new counter

    LUA: ClassVar[str]
    """Defines `algorithms.NAME(key, window, cost)` for `limiter/consume.lua`.

    That function returns `remaining`, `reset`, `delay`, and a function that consumes its argument.
    """

    @abstractmethod
    def evaluate(self, window: Window, cost: int, now: int) -> tuple[int, int, int]:
        """Return the `remaining`, `reset` and `delay` of a `CounterState`, as if `cost` were consumed."""

    @abstractmethod
    def consume(self, window: Window, cost: int, now: int) -> None:
        """Consume `cost`, and update `expires_at`. A negative cost is a refund, of at most what is consumed."""


def divide_ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
