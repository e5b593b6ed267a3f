"""Listening to calls that offer no hook: `backward()`, and the steps of a scaler or an engine."""

import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

Listener = Callable[..., AbstractContextManager[Any]]


def tap(owner: Any, name: str, listener: Listener) -> Callable[[], None]:
    """Run each call of a module's, class's or object's function inside `listener(*arguments)`.

    The listener is a bound method, and its object is not kept alive. One that is added by another
    still hears the same call. Returns a function that undoes this, as that object's end does.
    """
    if not hasattr(vars(owner).get(name), "tapped_by"):
        setattr(owner, name, _tapped(getattr(owner, name), own=name in vars(owner)))
    tapped, reference, home = vars(owner)[name], weakref.WeakMethod(listener), weakref.ref(owner)
    listeners, ours = tapped.tapped_by, tapped.identity
    listeners.append(reference)

    def remove() -> None:
        listeners[:] = [each for each in listeners if each is not reference]
        now = vars(home() or object).get(name)
        # Whoever has wrapped it since still calls it, and it then only passes the call on.
        if not listeners and id(now) == ours:
            _restore(home(), name, now)

    return weakref.finalize(listener.__self__, remove)  # type: ignore[attr-defined]


def _tapped(original: Callable[..., Any], *, own: bool) -> Callable[..., Any]:
    listeners: list[weakref.WeakMethod[Listener]] = []

    @functools.wraps(original)
    def tapped(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for reference in listeners:
                if listener := reference():
                    stack.enter_context(listener(*args, **kwargs))
            return original(*args, **kwargs)

    vars(tapped).update(tapped_by=listeners, identity=id(tapped), own=own)
    return tapped


def _restore(owner: Any, name: str, tapped: Any) -> None:
    if tapped.own:
        setattr(owner, name, tapped.__wrapped__)
    else:
        delattr(owner, name)
