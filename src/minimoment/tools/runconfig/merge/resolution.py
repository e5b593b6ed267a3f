"""`Resolution`: the working state of stage 5, with the helpers that decide one setting."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from minimoment.step.recipes import asks_for_offload
from minimoment.tools.runconfig.arguments import Arguments
from minimoment.tools.runconfig.frameworks import KEYS_OF_SETTING, TRAINER
from minimoment.tools.runconfig.frameworks._base import RunSoFar
from minimoment.tools.runconfig.origins import NotUnderstood, Origin, Sourced, assumed, default
from minimoment.tools.runconfig.translate.translation import Translation
from minimoment.tools.runconfig.values import Converter


class Resolution:
    """What the user wrote, and the settings that have been decided so far.

    `run["gpus"]` is the value of a decided setting, and `run.decided["gpus"]` has its origin too.
    """

    def __init__(
        self,
        translation: Translation,
        hidden_size: int | None,
        model_dtype: str | None,
        *,
        use_deepspeed_values: bool,
    ) -> None:
        self.sources = translation.sources
        self.framework = translation.framework
        self.arguments = translation.arguments
        self.ignored = translation.ignored
        self.launcher = translation.launcher
        self.deepspeed = translation.deepspeed
        self.hidden_size = hidden_size
        self.model_dtype = model_dtype
        self._use_deepspeed_values = use_deepspeed_values

        self.decided: dict[str, Sourced] = {}
        #: FSDP's options without their prefix, once it is known that the run uses FSDP.
        self.fsdp: Arguments | None = None
        self.notes = list(translation.notes)
        self.not_understood = list(translation.sources.not_understood)

    def __getitem__(self, name: str) -> Any:
        return self.decided[name].value

    def stated(self, name: str) -> Sourced | None:
        """A setting as the arguments give it, under any framework's key for it."""
        return self.arguments.choose(**KEYS_OF_SETTING[name])

    def from_deepspeed(self, convert: Converter, *keys: str) -> Sourced | None:
        """The value of the first of `keys` that the DeepSpeed config sets, other than to "auto"."""
        if self.deepspeed and self._use_deepspeed_values:
            return self.deepspeed.find(convert, *keys)
        return None

    def decide(self, name: str, *candidates: Sourced | None) -> None:
        """Take the first candidate that is not None, or else the framework's default."""
        for candidate in candidates:
            if candidate:
                self.decided[name] = candidate
                return
        self.decided[name] = self.default(name)

    def decide_from_arguments(self, name: str, *fallbacks: Sourced | None) -> None:
        """Take the arguments' value, or else the first fallback, or else the default."""
        self.decide(name, self.stated(name), *fallbacks)

    def derived_from(self, name: str, value: Any) -> Sourced:
        """A value that follows from the setting `name`, and so has that setting's origin."""
        return Sourced(value, self.decided[name].origin)

    def default(self, name: str) -> Sourced:
        """The framework's default for a setting, or else the Trainer's."""
        defaults = self.framework.defaults if name in self.framework.defaults else TRAINER.defaults
        value = defaults[name]
        if callable(value):
            value = value(self._run_so_far())
        return value if isinstance(value, Sourced) else self.as_default(value)

    def _run_so_far(self) -> RunSoFar:
        return RunSoFar(
            arguments=self.arguments,
            decided=self.decided,
            program=self.sources.program,
            task=self.sources.task,
            own_script=bool(self.sources.program) and not self.sources.framework_is_explicit,
            launched_by=self.sources.launched_by,
            saved_dtype=assumed(self.model_dtype, "the dtype in the model's config"),
            uses_fsdp=self.fsdp is not None,
        )

    def as_default(self, value: Any) -> Sourced:
        return default(value, f"{self.framework.title}'s default")

    def assume_if_incomplete(self, value: Any, flag: str) -> Sourced | None:
        """Assume `value` if no file gave the run's arguments, as the default may then not apply."""
        return None if self.sources.complete else assumed(value, f"no {flag} was given")

    def report_not_understood(self, origin: Origin, why: str) -> None:
        self.not_understood.append(NotUnderstood(origin, why))

    @contextmanager
    def overridden_by(self, winner: Sourced | None) -> Iterator[None]:
        """If `winner` decides the setting, do not count the lookups inside as consulted.

        An argument whose value is unknown is then not reported, because it does not matter.
        """
        consulted_arguments = set(self.arguments.consulted)
        consulted_options = set(self.launcher.consulted)
        yield
        if winner:
            self.arguments.consulted = consulted_arguments
            self.launcher.consulted = consulted_options

    @property
    def ranks_per_batch(self) -> int:
        """How many ranks split one batch's tensors, layers and sequences among them."""
        return self["tensor_parallel"] * self["pipeline_parallel"] * self["context_parallel"]

    @property
    def offload(self) -> Origin | None:
        """Where our own offload is asked for, if it is. The engine and the dtype depend on that."""
        options = self.stated("optim_args")
        return options.origin if options and asks_for_offload(options.value) else None

    @property
    def no_trainer(self) -> bool:
        """Whether the script calls DeepSpeed itself, with no Trainer."""
        return self.deepspeed is not None and self.deepspeed.no_trainer
