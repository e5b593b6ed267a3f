"""The error for a release or mode of DeepSpeed whose internals are not as this package expects."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from minimoment.core.errors import InputError


def unknown_layout_error(detail: str) -> InputError:
    version = getattr(sys.modules.get("deepspeed"), "__version__", "?")
    return InputError(
        f"minimoment does not know how DeepSpeed {version} has laid out these parameters "
        f"({detail}). Use a release and a mode named in docs/sharding.md."
    )


@contextmanager
def reading_internals() -> Iterator[None]:
    """Report a missing attribute as an unsupported release of DeepSpeed."""
    try:
        yield
    except AttributeError as error:
        raise unknown_layout_error(str(error)) from error
