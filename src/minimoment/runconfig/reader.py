"""From files and flags to a `Setup`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from minimoment.core.errors import InputError
from minimoment.runconfig.arguments import Arguments
from minimoment.runconfig.deepspeed import DeepSpeedConfig
from minimoment.runconfig.flags import read_typed_flags
from minimoment.runconfig.optimizer import resolve_optimizer
from minimoment.runconfig.origins import Entry, Origin, printable
from minimoment.runconfig.resolution import Resolution
from minimoment.runconfig.settings import Framework, Settings
from minimoment.runconfig.sharding import resolve_sharding
from minimoment.runconfig.sources import Sources, read_sources
from minimoment.runconfig.training import resolve_adapters, resolve_forward, resolve_precision


@dataclass(frozen=True)
class Setup:
    """A training run, as its files and flags describe it.

    Attributes:
        origins: Where each field of `settings` came from.
        arguments: The Trainer's and the framework's arguments, as they were written.
        launcher: Accelerate's config and the launcher's flags, with their sections flattened.
        fsdp: FSDP's options without their `fsdp_` prefix, if the run uses it.
        notes: What could not be followed, or was read in a way that may be unexpected.
    """

    framework: Framework
    settings: Settings
    origins: Mapping[str, Origin]
    arguments: Arguments
    launcher: Arguments
    deepspeed: DeepSpeedConfig | None
    fsdp: Arguments | None
    notes: tuple[str, ...]
    _sources: Sources = field(repr=False)
    _model: tuple[int | None, str | None] = field(repr=False)

    @property
    def files(self) -> dict[str, str]:
        """The kind of each file that was read."""
        followed = self.deepspeed and self.deepspeed.source == "json" and self.deepspeed.file
        return self._sources.files | ({followed: "deepspeed"} if followed else {})

    @property
    def complete(self) -> bool:
        """Whether a file or script gave the run's arguments, so that the rest have defaults."""
        return self._sources.complete

    @property
    def assumed(self) -> dict[str, Entry]:
        """The settings that had to be guessed."""
        return {
            name: Entry(getattr(self.settings, name), origin)
            for name, origin in self.origins.items()
            if origin.kind == "assumed" and name != "engine"
        }

    def with_flags(self, flags: Sequence[str]) -> "Setup":
        """The same set-up with more flags, which override everything in it."""
        with _printable_errors():
            return _resolve(self._sources.with_layer(read_typed_flags(flags)), *self._model)

    def with_model(self, hidden_size: int, dtype: str | None = None) -> "Setup":
        """The same set-up, with what follows from the model's config."""
        return _resolve(self._sources, hidden_size, dtype)

    def by_arguments(self) -> "Setup":
        """The same set-up with no argument taken from the DeepSpeed JSON, to compare the two."""
        return _resolve(self._sources, *self._model, literals=False)


def read_setup(files: Sequence[str | Path] = (), flags: Sequence[str] = ()) -> Setup:
    """Read a set-up. A later file overrides an earlier one, and the flags override them all.

    Args:
        files: Paths, "-" for standard input, or command lines. Each is known by its content.
        flags: The words as typed, such as `["--bf16", "--gpus=8"]`.

    Raises:
        InputError: If a file or a flag cannot be read.
    """
    with _printable_errors():
        layer = read_typed_flags(flags)
        return _resolve(read_sources(files).with_layer(layer), None, None)


def _resolve(
    sources: Sources, hidden_size: int | None, dtype: str | None, literals: bool = True
) -> Setup:
    run = Resolution(sources, hidden_size, dtype, literals)
    resolve_sharding(run)
    resolve_adapters(run)
    resolve_precision(run)
    resolve_forward(run)
    resolve_optimizer(run)
    settings = Settings(**{name: entry.value for name, entry in run.decided.items()})
    if run.deepspeed:
        run.deepspeed.resolve(settings, hidden_size)
    for entry in (*run.arguments.unknown.values(), *run.launcher.unknown.values()):
        run.notes.append(
            f"{entry.origin} is {entry.value.text}, which only a run would tell, so it was left "
            "out. Give its value as a flag."
        )
    return Setup(
        framework=run.framework,
        settings=settings,
        origins={name: entry.origin for name, entry in run.decided.items()},
        arguments=run.arguments,
        launcher=run.launcher,
        deepspeed=run.deepspeed,
        fsdp=run.fsdp,
        notes=tuple(dict.fromkeys(map(printable, run.notes))),
        _sources=sources,
        _model=(hidden_size, dtype),
    )


@contextmanager
def _printable_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(printable(str(error))) from None
