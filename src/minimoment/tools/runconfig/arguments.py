"""`Arguments`: the named values of several files and flags, where a later one overrides."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.origins import Sourced, short_repr
from minimoment.tools.runconfig.values import UNDECIDED, Converter

#: The entries of one file or one set of flags, by name.
ArgumentLayer = dict[str, Sourced]


@dataclass(frozen=True)
class Unknown:
    """A value that only running the script would tell, such as `$1`."""

    text: str

    def __str__(self) -> str:
        return self.text


def convert_entry(entry: Sourced, convert: Converter) -> Sourced:
    """Convert an entry's value. If it is invalid, raise an error that names its file and line."""
    try:
        return Sourced(convert(entry.value), entry.origin)
    except ValueError as expected:
        is_bare_flag = entry.value is True and entry.origin.key.startswith("-")
        actual = "and has no value" if is_bare_flag else f"not {short_repr(entry.value)}"
        raise entry.origin.error(f"must be {expected}, {actual}.") from None


class Arguments(dict[str, Sourced]):
    """A stack of layers, lowest priority first.

    As a dict, it holds the winning entry for every name that was written, not yet converted.
    """

    def __init__(self, layers: Sequence[ArgumentLayer] = ()) -> None:
        super().__init__()
        for layer in layers:
            self.update(layer)
        self.layers = tuple(layers)
        #: The entries that were looked up and whose value is `Unknown`.
        self.unknown: dict[str, Sourced] = {}
        #: The names that a lookup has examined. Only these can have affected a setting.
        self.consulted: set[str] = set()

    def choose(self, **converters: Converter) -> Sourced | None:
        """Look up a setting that several names can state, each with its own converter.

        The highest layer wins, and within a layer the name that is passed first. A converter
        returns `UNDECIDED` if its value does not decide the setting, and the search goes on.
        """
        overridden: set[str] = set()
        for layer in reversed(self.layers):
            for name, convert in converters.items():
                entry = layer.get(name)
                if entry is None or name in overridden:
                    continue
                self.consulted.add(name)
                if isinstance(entry.value, Unknown):
                    self.unknown[name] = entry
                    continue
                overridden.add(name)
                if entry.value is None:
                    continue
                converted = convert_entry(entry, convert)
                if converted.value is not UNDECIDED:
                    return converted
        return None

    def find(self, convert: Converter, *names: str) -> Sourced | None:
        """As `choose`, with one converter for all the names."""
        return self.choose(**dict.fromkeys(names, convert))

    def value(self, convert: Converter, *names: str, otherwise: Any = None) -> Any:
        """As `find`, but returns the value without its origin."""
        entry = self.find(convert, *names)
        return entry.value if entry else otherwise

    def on(self, *names: str) -> Sourced | None:
        """The entry of a switch if it is on, and None if it is off or missing."""
        entry = self.find(values.switch, *names)
        return entry if entry and entry.value else None
