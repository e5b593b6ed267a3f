"""Checks that an optional dependency is installed, and says how to install it if not."""

from importlib.util import find_spec


class MissingExtraError(ImportError):
    """A package from one of our extras is needed and not installed."""


def require(*modules: str, extra: str) -> None:
    """Raise unless these top-level modules are installed. They are not imported."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise MissingExtraError(
            f"This needs {' and '.join(missing)}, which is not installed. In minimoment's "
            f'source folder, run: pip install ".[{extra}]" '
            f'(or pip install "minimoment[{extra}] @ git+URL" with the repository\'s URL).',
            name=missing[0],
        )
