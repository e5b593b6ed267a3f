"""The state of one reading: what was written, and the settings that are decided so far."""

from collections.abc import Callable
from typing import Any

from minimoment.runconfig import values
from minimoment.runconfig.arguments import Arguments
from minimoment.runconfig.deepspeed import DeepSpeedConfig, find_deepspeed
from minimoment.runconfig.origins import Entry, assumed, default
from minimoment.runconfig.settings import Framework
from minimoment.runconfig.sources import Sources

TITLES: dict[Framework, str] = {
    "trainer": "the Trainer",
    "llamafactory": "LLaMA-Factory",
    "swift": "ms-swift",
    "paddlenlp": "PaddleNLP",
}


class Resolution:
    """`literals` is whether a value in the DeepSpeed JSON stands in for a missing argument."""

    def __init__(
        self, sources: Sources, hidden_size: int | None, model_dtype: str | None, literals: bool
    ) -> None:
        self.literals = literals
        self.sources, self.hidden_size, self.model_dtype = sources, hidden_size, model_dtype
        self.arguments = Arguments(sources.arguments)
        self.launcher = Arguments(sources.launcher)
        self.notes = list(sources.notes)
        self.framework: Framework = self.arguments.value(
            values.one_of({name: name for name in TITLES}),
            "framework",
            otherwise=sources.framework or "trainer",
        )
        #: The FSDP options, without their prefix, if the run uses FSDP.
        self.fsdp: Arguments | None = None
        self.deepspeed: DeepSpeedConfig | None = find_deepspeed(
            sources, self.arguments, self.launcher, self.notes
        )
        self.decided: dict[str, Entry] = {}

    def __getitem__(self, name: str) -> Any:
        return self.decided[name].value

    def decide(self, name: str, *candidates: Entry | None) -> None:
        """Take the first candidate that there is."""
        self.decided[name] = next(entry for entry in candidates if entry is not None)

    def following(self, name: str, value: Any) -> Entry:
        """A value that another setting causes."""
        return Entry(value, self.decided[name].origin)

    def default(self, usual: Any, **by_framework: Any) -> Entry:
        """The default of this framework, which is `usual` unless it is named."""
        value = by_framework.get(self.framework, usual)
        return default(value, f"{TITLES[self.framework]}'s default")

    def default_or_guess(self, entry: Entry, guess: Any, flag: str) -> Entry:
        """A default holds only if all the run's arguments were given."""
        return entry if self.sources.complete else assumed(guess, f"no {flag} was given")

    def in_json(self, convert: Callable[[Any], Any], *keys: str) -> Entry | None:
        return self.deepspeed.find(convert, *keys) if self.deepspeed and self.literals else None
