"""Changes to a user's modules that can be undone, and that a copy or a pickle of them leaves out.

A script may copy its model for an average of the weights or for a reference. The copy must be an
ordinary model.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


class Uncopied:
    """Calls `function`. In a copy or a pickle of its owner, it becomes `stand_in`."""

    def __init__(self, function: Callable[..., Any], stand_in: Callable[..., Any]) -> None:
        self._function, self._stand_in = function, stand_in

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> Any:
        return functools.partial, (self._stand_in,)


def as_hook(function: Callable[..., Any]) -> Uncopied:
    """A module's hook that does nothing in a copy of the module."""
    return Uncopied(function, _do_nothing)


def _do_nothing(*_: Any, **__: Any) -> None:
    return None


@contextmanager
def wrapped_forward(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Make this one module call `wrapper(forward, *args, **kwargs)` in place of its `forward`.

    The module's hooks stay outside the wrapper.
    """
    own = vars(module).get("forward")
    forward = own or functools.partial(_class_forward, module)
    replacement = Uncopied(functools.partial(wrapper, forward), forward)
    # Trainers read the signature, to choose the columns of a data set that the model gets.
    vars(replacement)["__wrapped__"] = module.forward
    # A wrapper such as Fabric's would pass `setattr` on to the module inside it.
    vars(module)["forward"] = replacement
    try:
        yield
    finally:
        if vars(module).get("forward") is not replacement:
            replacement._function = forward  # Someone else has wrapped ours since.
        elif own:
            vars(module)["forward"] = own
        else:
            del vars(module)["forward"]


def _class_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """The class is looked up at each call, because FSDP2 and parametrizations replace it."""
    return type(module).forward(module, *args, **kwargs)
