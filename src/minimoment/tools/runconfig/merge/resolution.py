"""The state of one reading: what was written, and the settings that are decided so far."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.arguments import Arguments, Layer
from minimoment.tools.runconfig.frameworks import (
    FRAMEWORKS,
    KNOWN,
    SPELLINGS,
    TRAINER,
    TrainingFramework,
)
from minimoment.tools.runconfig.origins import NotUnderstood, Origin, Sourced, assumed, default
from minimoment.tools.runconfig.translate.deepspeed import find_deepspeed
from minimoment.tools.runconfig.translate.launcher import named_launcher
from minimoment.tools.runconfig.translate.sources import Sources


class Resolution:
    """`literals` is whether a value in the DeepSpeed JSON stands in for a missing argument."""

    def __init__(
        self, sources: Sources, hidden_size: int | None, model_dtype: str | None, literals: bool
    ) -> None:
        self.literals = literals
        self.sources, self.hidden_size, self.model_dtype = sources, hidden_size, model_dtype
        self.notes = list(sources.notes)
        self.not_understood = list(sources.not_understood)
        usual = FRAMEWORKS[sources.framework or "trainer"]
        self.framework: TrainingFramework = Arguments(sources.arguments).value(
            values.one_of(FRAMEWORKS), "framework", otherwise=usual
        )
        #: What the files hold and the framework does not take, although another might.
        self.ignored: Layer = {}
        layers = [self._as_it_reads(layer) for layer in sources.arguments]
        flagged = {n for layer in layers for n, e in layer.items() if e.origin.kind == "flag"}
        overrides = {name: e for name, e in sources.overrides.items() if name not in flagged}
        self.arguments = Arguments([*layers, overrides])
        self.launcher = Arguments([named_launcher(self.arguments), *sources.launcher])
        #: The FSDP options, without their prefix, if the run uses FSDP.
        self.fsdp: Arguments | None = None
        self.deepspeed = find_deepspeed(sources, self.arguments, self.launcher, self.notes)
        self.decided: dict[str, Sourced] = {}

    def _as_it_reads(self, layer: Layer) -> Layer:
        """A file's keys mean what its framework means by them. Typed flags may be anyone's."""
        written = {name: entry for name, entry in layer.items() if entry.origin.kind == "file"}
        typed = {name: entry for name, entry in layer.items() if name not in written}
        if not self.framework.extends_trainer:
            for name, entry in list(written.items()):
                environment = name.isupper() and name in KNOWN
                if name not in self.framework.vocabulary and entry.origin.key and not environment:
                    del written[name]
                    self.ignored |= {} if entry.value is None else {name: entry}
        return self.framework.adapt(written) | typed

    def __getitem__(self, name: str) -> Any:
        return self.decided[name].value

    def stated(self, name: str) -> Sourced | None:
        """A setting as the arguments give it, under any framework's key for it."""
        return self.arguments.choose(**SPELLINGS[name])

    def settle(self, name: str, *fallbacks: Sourced | None) -> None:
        """Decide a setting the usual way: by the arguments, else the fallbacks, else a default."""
        self.decide(name, self.stated(name), *fallbacks)

    def decide(self, name: str, *candidates: Sourced | None) -> None:
        """Take the first candidate that there is, or else the framework's default."""
        self.decided[name] = next(filter(None, candidates), None) or self.default(name)

    def following(self, name: str, value: Any) -> Sourced:
        """A value that another setting causes."""
        return Sourced(value, self.decided[name].origin)

    def default(self, name: str) -> Sourced:
        value = {**TRAINER.defaults, **self.framework.defaults}[name]
        value = value(self) if callable(value) else value
        return value if isinstance(value, Sourced) else self.as_default(value)

    def as_default(self, value: Any) -> Sourced:
        return default(value, f"{self.framework.title}'s default")

    def guess(self, value: Any, flag: str) -> Sourced | None:
        """A default holds only if all the run's arguments were given. Else this stands in."""
        return None if self.sources.complete else assumed(value, f"no {flag} was given")

    def doubt(self, origin: Origin, why: str) -> None:
        self.not_understood.append(NotUnderstood(origin, why))

    @contextmanager
    def overridden(self, by: Sourced | None) -> Iterator[None]:
        """If `by` decides the setting, then what is looked at inside does not count as needed."""
        before = set(self.arguments.consulted), set(self.launcher.consulted)
        yield
        if by:
            self.arguments.consulted, self.launcher.consulted = before

    @property
    def ranks_per_batch(self) -> int:
        """How many split one batch's tensors, layers and sequences among them."""
        return self["tensor_parallel"] * self["pipeline_parallel"] * self["context_parallel"]

    @property
    def saved_dtype(self) -> Sourced:
        return assumed(self.model_dtype, "the dtype in the model's config")

    @property
    def raw_deepspeed(self) -> bool:
        return self.deepspeed is not None and self.deepspeed.raw

    def in_json(self, convert: values.Converter, *keys: str) -> Sourced | None:
        return self.deepspeed.find(convert, *keys) if self.deepspeed and self.literals else None
