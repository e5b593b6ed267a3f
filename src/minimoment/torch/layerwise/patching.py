"""Changes to a user's modules that can be undone, and that a copy or a pickle of them leaves out.

A script may copy its model for an average of the weights or for a reference. The copy must be an
ordinary model.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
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


def drop_patches(module: nn.Module) -> None:
    """Make this module run as a copy of it would."""
    attributes = vars(module)
    for table in (attributes, attributes["_forward_hooks"]):
        for key, value in list(table.items()):
            while isinstance(value, Uncopied):
                table[key] = value = value._stand_in
            if isinstance(value, functools.partial) and value.func is _class_method:
                del table[key]


def as_hook(function: Callable[..., Any]) -> Uncopied:
    """A module's hook that does nothing in a copy of the module."""
    return Uncopied(function, _do_nothing)


def _do_nothing(*_: Any, **__: Any) -> None:
    return None


def wrapped_forward(module: nn.Module, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """The module's hooks stay outside the wrapper."""
    return wrapped_method(module, "forward", wrapper)


@contextmanager
def wrapped_method(module: nn.Module, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Make this one module call `wrapper(method, *args, **kwargs)` in place of a method."""
    own = vars(module).get(name)
    method = own or functools.partial(_class_method, module, name)
    replacement = Uncopied(functools.partial(wrapper, method), method)
    # Trainers read the signature, to choose the columns of a data set that the model gets.
    vars(replacement)["__wrapped__"] = getattr(module, name)
    # A wrapper such as Fabric's would pass `setattr` on to the module inside it.
    vars(module)[name] = replacement
    try:
        yield
    finally:
        if vars(module).get(name) is not replacement:
            replacement._function = method  # Someone else has wrapped ours since.
        elif own:
            vars(module)[name] = own
        else:
            del vars(module)[name]


def _class_method(module: nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """The class is looked up at each call, because FSDP2 and parametrizations replace it."""
    return getattr(type(module), name)(module, *args, **kwargs)
