"""Helpers that patch other libraries: wrap a function, replace an attribute, extend an enum."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any

from minimoment.core.errors import InputError


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function of a module, class or object by `wrapper(original, *args, **kwargs)`."""
    original = require_attribute(owner, name)
    kind = type(vars(owner).get(name))
    if kind is classmethod:
        original = original.__func__

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, kind(wrapped) if kind in (staticmethod, classmethod) else wrapped)


@contextmanager
def temporary_attribute(instance: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute or method on one object for the body of a `with`, and then restore it."""
    attributes = vars(instance)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(before)


@contextmanager
def temporarily_wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """`wrap` a function of a module or a method of one object, for the body of a `with`."""
    with temporary_attribute(
        owner, name, functools.partial(wrapper, require_attribute(owner, name))
    ):
        yield


def require_attribute(owner: Any, name: str) -> Any:
    """Get an attribute of a framework's module, class or object, or raise that it is missing."""
    if not hasattr(owner, name):
        owner = owner if hasattr(owner, "__name__") else type(owner)
        package = getattr(owner, "__module__", owner.__name__).partition(".")[0]
        version = getattr(sys.modules.get(package), "__version__", "of this release")
        raise InputError(
            f"minimoment cannot register with {package} {version}, which has no "
            f"{owner.__name__}.{name}. Install a release named in docs/trainers.md, or use "
            "minimoment.trainers.use_optimizer, which patches nothing."
        )
    return getattr(owner, name)


def extend_enum(enum: type[Enum], values: Iterable[str]) -> None:
    """Add members to an enum of strings. A value that it already has is left alone.

    `enum` has no public way to do this, so the private tables are filled in directly.
    """
    for value in values:
        if value in enum._value2member_map_:
            continue
        member: Any = str.__new__(enum, value) if issubclass(enum, str) else object.__new__(enum)
        member._name_, member._value_ = value.upper(), value
        # Saved training arguments must load where minimoment is not registered, or not installed.
        member.__reduce_ex__ = functools.partial(_pickled_as_text, value)
        type.__setattr__(enum, member._name_, member)
        enum._member_map_[member._name_] = enum._value2member_map_[value] = member
        enum._member_names_.append(member._name_)


def _pickled_as_text(value: str, protocol: int) -> tuple[type[str], tuple[str]]:
    return str, (value,)
