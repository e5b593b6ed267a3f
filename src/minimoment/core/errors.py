"""The error for a problem that the user can fix, and helpers that build parts of messages."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """An argument or file that cannot be used. The command line prints it and exits with 2."""


def capture_error(cause: str, fix: str = "") -> InputError:
    """The error for a step that cannot be captured in a CUDA graph."""
    remedy = f"{fix}, or call" if fix else "Call"
    problem = f"This step cannot be captured in a CUDA graph: {cause}"
    return InputError(f"{problem}. {remedy} step() outside the graph.")


def not_warmed_up_error() -> InputError:
    """The error for capturing a step in a CUDA graph before its kernels exist."""
    return capture_error(
        "it needs state or kernels that no earlier step has made",
        "First take an ordinary step with the same parameters, options and kinds of gradient",
    )


def choices_hint(word: object, known: Iterable[object]) -> str:
    """A hint for an unknown word: the closest known word, if one is close, and then all of them."""
    names = [str(name) for name in known]
    close = get_close_matches(str(word), names, n=1)
    guess = f"Did you mean {close[0]}? " if close and close[0] != str(word) else ""
    return f"{guess}Choose from: {', '.join(names)}."


def check_choice(option: str, value: object, known: Iterable[object]) -> None:
    """Refuse a value that is not one of the option's choices."""
    choices = list(known)
    if value not in choices:
        raise InputError(f"{option}={value!r} is not known. {choices_hint(value, choices)}")


def some_of(names: Iterable[str], limit: int = 5) -> str:
    """The first few names and a count of the rest, such as "a, b and 7 more"."""
    listed = list(names)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest
