"""Named values from several files and flags, of which the last to speak wins."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.origins import Sourced, brief
from minimoment.tools.runconfig.values import Converter

Layer = dict[str, Sourced]


@dataclass(frozen=True)
class Unknown:
    """A value that only running the script would tell, such as `$1`."""

    text: str

    def __str__(self) -> str:
        return self.text


def typed(entry: Sourced, convert: Converter) -> Sourced:
    """An entry with its value converted, or an error that names its place."""
    try:
        return Sourced(convert(entry.value), entry.origin)
    except ValueError as expected:
        bare = entry.value is True and entry.origin.key.startswith("-")
        got = "and has no value" if bare else f"not {brief(entry.value)}"
        raise entry.origin.error(f"must be {expected}, {got}.") from None


class Arguments(dict[str, Sourced]):
    """The layers, lowest first. As a mapping it holds every name that was written, untyped."""

    def __init__(self, layers: Sequence[Layer] = ()) -> None:
        super().__init__(pair for layer in layers for pair in layer.items())
        self.layers = tuple(layers)
        #: What was asked for and could not be known.
        self.unknown: dict[str, Sourced] = {}
        #: The names that a setting was looked for under, before one of them decided it.
        self.consulted: set[str] = set()

    def choose(self, **converters: Converter) -> Sourced | None:
        """One setting that has several spellings: from the highest layer, the first one named.

        A converter may answer `...` to say that its argument does not decide the setting.
        """
        passed: set[str] = set()
        for layer in reversed(self.layers):
            for name, convert in converters.items():
                entry = layer.get(name)
                if entry is None or name in passed:
                    continue
                self.consulted.add(name)
                if isinstance(entry.value, Unknown):
                    self.unknown[name] = entry
                    continue
                passed.add(name)
                if entry.value is not None and (found := typed(entry, convert)).value is not ...:
                    return found
        return None

    def find(self, convert: Converter, *names: str) -> Sourced | None:
        return self.choose(**dict.fromkeys(names, convert))

    def value(self, convert: Converter, *names: str, otherwise: Any = None) -> Any:
        found = self.find(convert, *names)
        return found.value if found else otherwise

    def on(self, *names: str) -> Sourced | None:
        """The entry of a switch, if it is on."""
        found = self.find(values.switch, *names)
        return found if found and found.value else None
