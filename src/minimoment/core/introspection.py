"""Every look at the call stack or the garbage collector, for libraries that leave no other sign."""

import gc
import sys
from collections.abc import Iterator
from types import FrameType
from typing import TypeVar

T = TypeVar("T")


def frames() -> Iterator[tuple[str, FrameType]]:
    """The callers from the innermost outwards, each with the name of its module."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame.f_globals.get("__name__") or "", frame
        frame = frame.f_back


def called_from(package: str, function: str | None = None) -> bool:
    """Whether a caller lies in `package` and, if one is given, is the function of that name."""
    return any(
        f"{module}.".startswith(f"{package}.") and function in (None, frame.f_code.co_name)
        for module, frame in frames()
    )


def calling_objects(module: str) -> Iterator[object]:
    """The objects whose methods in this module are calling, from the innermost outwards.

    Reading a frame's locals keeps them alive for longer, so the user's own frames are left alone.
    """
    return (frame.f_locals.get("self") for name, frame in frames() if name == module)


def live_instances(cls: type[T]) -> list[T]:
    """Every object of this class that the garbage collector tracks. It is slow."""
    # isinstance() would ask each object for its `__class__`, which runs the code of lazy proxies.
    return [each for each in gc.get_objects() if issubclass(type(each), cls)]
