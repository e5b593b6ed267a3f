"""Wraps functions that offer no hook: `backward()`, and a scaler's or DeepSpeed's `step()`."""

import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

Listener = Callable[..., AbstractContextManager[Any]]


def patch_call(owner: Any, name: str, listener: Listener) -> Callable[[], None]:
    """Run each call of `owner.name` inside the context `listener(*args, **kwargs)`.

    All listeners of one function share one wrapper. A listener that is added by another listener,
    during a call, is entered for that same call.

    Args:
        owner: A module, a class or an object.
        listener: A bound method. The patch does not keep its object alive.

    Returns:
        A function that removes the listener. That also happens when the listener's object is freed.
    """
    listener_ref = weakref.WeakMethod(listener)
    # The garbage collector may free the last other listener just now, which removes the wrapper.
    while True:
        wrapper: Any = vars(owner).get(name)
        if not hasattr(wrapper, "listeners_of_patch"):
            wrapper = _make_wrapper(getattr(owner, name), inherited=name not in vars(owner))
            setattr(owner, name, wrapper)
        wrapper.listeners_of_patch.append(listener_ref)
        if vars(owner).get(name) is wrapper:
            break

    # The finalizer keeps `remove` alive, so that must refer to neither the owner nor the wrapper.
    listeners, wrapper_id = wrapper.listeners_of_patch, wrapper.id_of_patch
    owner_ref = weakref.ref(owner)

    def remove() -> None:
        listeners[:] = [other for other in listeners if other is not listener_ref]
        live_owner = owner_ref()
        if listeners or live_owner is None:
            return
        # If other code has wrapped the wrapper since, it stays, and only passes calls on.
        current = vars(live_owner).get(name)
        if id(current) == wrapper_id:
            _restore(live_owner, name, current)

    return weakref.finalize(listener.__self__, remove)  # type: ignore[attr-defined]


def _make_wrapper(original: Callable[..., Any], *, inherited: bool) -> Any:
    listeners: list[weakref.WeakMethod[Listener]] = []

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            # Entering a listener may add or remove others, so the list is read anew each time.
            entered: list[weakref.WeakMethod[Listener]] = []
            while listener_ref := next((ref for ref in listeners if ref not in entered), None):
                entered.append(listener_ref)
                if listener := listener_ref():
                    stack.enter_context(listener(*args, **kwargs))
            return original(*args, **kwargs)

    # `functools.wraps` copies these onto any later wrapper. The id tells ours from such a copy.
    vars(wrapper).update(listeners_of_patch=listeners, id_of_patch=id(wrapper), inherited=inherited)
    return wrapper


def _restore(owner: Any, name: str, wrapper: Any) -> None:
    if wrapper.inherited:
        delattr(owner, name)
    else:
        setattr(owner, name, wrapper.__wrapped__)
