"""From files and flags to a `Setup`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from minimoment.core.errors import InputError
from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.arguments import Arguments, Layer
from minimoment.tools.runconfig.frameworks import FRAMEWORKS
from minimoment.tools.runconfig.merge.accounting import account
from minimoment.tools.runconfig.merge.devices import resolve_devices
from minimoment.tools.runconfig.merge.objective import resolve_objective
from minimoment.tools.runconfig.merge.optimizer import resolve_optimizer
from minimoment.tools.runconfig.merge.resolution import Resolution
from minimoment.tools.runconfig.merge.sharding import resolve_sharding
from minimoment.tools.runconfig.merge.training import (
    resolve_adapters,
    resolve_forward,
    resolve_precision,
)
from minimoment.tools.runconfig.origins import printable
from minimoment.tools.runconfig.parse.flags import read_typed_flags
from minimoment.tools.runconfig.settings import LIMITS, RunSettings
from minimoment.tools.runconfig.translate.sources import Sources, read_sources


class Setup:
    """A training run, as its files and flags describe it.

    Attributes:
        origins: Where each field of `settings` came from.
        arguments: The Trainer's and the framework's arguments, as they were written.
        launcher: Accelerate's config and the launcher's flags, with their sections flattened.
        fsdp: FSDP's options without their `fsdp_` prefix, if the run uses it.
        files: The kind of each file that was read.
        documents: The contents of those that are JSON or YAML.
        complete: Whether a file or script gave the run's arguments, so that the rest have defaults.
        assumed: The settings that had to be guessed.
        not_understood: Each key, flag or file that was neither used nor known to be harmless.
        notes: What was read in a way that may be unexpected.
    """

    def __init__(self, run: Resolution) -> None:
        self._sources, self._model = run.sources, (run.hidden_size, run.model_dtype)
        self.framework, self.complete = run.framework.name, run.sources.complete
        self.arguments, self.launcher = run.arguments, run.launcher
        self.deepspeed, self.fsdp = run.deepspeed, run.fsdp
        self.settings = RunSettings(**{name: entry.value for name, entry in run.decided.items()})
        self.origins = {name: entry.origin for name, entry in run.decided.items()}
        self.assumed = {
            name: entry
            for name, entry in run.decided.items()
            if entry.origin.kind == "assumed" and name != "engine"
        }
        self.notes = tuple(dict.fromkeys(map(printable, run.notes)))
        self.not_understood = tuple(dict.fromkeys(run.not_understood))
        self.files, self.documents = dict(run.sources.files), run.sources.documents
        if self.deepspeed:
            self.deepspeed.resolve(self.settings, run.hidden_size)
            if self.deepspeed.source == "json" and not self.deepspeed.whole.key:
                self.files[self.deepspeed.file] = "deepspeed"

    def with_flags(self, flags: Sequence[str]) -> "Setup":
        """The same set-up with more flags, which override everything in it."""
        with _printable_errors():
            return self.with_layer(read_typed_flags(flags))

    def with_layer(self, flags: Layer) -> "Setup":
        return _resolve(self._sources.with_layer(flags), *self._model)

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
        named = Arguments([layer]).value(values.one_of(FRAMEWORKS), "framework")
        return _resolve(read_sources(files, named and named.name).with_layer(layer), None, None)


def _resolve(
    sources: Sources, hidden_size: int | None, dtype: str | None, literals: bool = True
) -> Setup:
    run = Resolution(sources, hidden_size, dtype, literals)
    resolve_devices(run)
    resolve_sharding(run)
    resolve_adapters(run)
    resolve_objective(run)
    resolve_precision(run)
    resolve_forward(run)
    resolve_optimizer(run)
    for name, most in LIMITS.items():
        if run[name] > most:
            origin = run.decided[name].origin
            raise InputError(f"{origin}: {name} is {run[name]:,}, past the limit of {most:,}.")
    run.not_understood += account(run)
    return Setup(run)


@contextmanager
def _printable_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(printable(str(error))) from None
