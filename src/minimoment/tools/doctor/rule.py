"""The `@rule` decorator, the `RunCase` that a rule inspects, and the `Problem` that it yields.

A rule is a function under `@rule`, in any module of `rules/`. It looks at a `RunCase` and yields a
`Problem` for each thing that is wrong. Its name, with hyphens, is the id that users see:

    @rule("The batch is one sequence.", "Raise it.", "https://example.org/why")
    def tiny_batch(case: RunCase) -> Problems:
        if case.settings.batch_size == 1:
            yield Problem("note", case.origin("batch_size"), "Each step sees one sequence.")
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from minimoment.tools.doctor.model import ModelSizes
from minimoment.tools.doctor.versions import Release
from minimoment.tools.findings import Severity
from minimoment.tools.runconfig import DeepSpeedConfig, Origin, Setup, Sourced, values
from minimoment.tools.runconfig.hardware import card_of


@dataclass(frozen=True)
class Problem:
    """One fault. `message` says what will happen. `fix`, if given, replaces the rule's fix."""

    severity: Severity
    where: Origin
    message: str
    fix: str = ""


Problems = Iterator[Problem]
Check = Callable[["RunCase"], Problems]


class MissingInput(Exception):
    """Raised by a rule that cannot decide. Its message names the missing flag or package."""


class RunCase:
    """What a rule inspects: a set-up, its model's sizes, and the releases that it will run on.

    `deepspeed` and `transformers` are the releases of those libraries. The DeepSpeed config is
    `setup.deepspeed`.
    """

    def __init__(
        self, setup: Setup, releases: dict[str, Release], model_sizes: ModelSizes | None
    ) -> None:
        self.setup = setup
        self.settings = setup.settings
        self.arguments = setup.arguments
        self.releases = releases
        self.deepspeed = releases["deepspeed"]
        self.transformers = releases["transformers"]
        self.model_sizes = model_sizes
        self.card = card_of(setup.settings)

    def release(self, library: str) -> Release:
        """A library's release, for a fault that needs an old library together with a new one.

        If `--versions` names any release that is not installed here, the run is on another
        machine. The releases that it does not name then count as unknown.
        """
        runs_elsewhere = any(
            release.given and release.text and not release.is_installed
            for release in self.releases.values()
        )
        release = self.releases[library]
        return release.unless_given() if runs_elsewhere else release

    def origin(self, setting: str) -> Origin:
        return self.setup.origins[setting]

    def at_stage(self, *stages: int) -> DeepSpeedConfig | None:
        """The DeepSpeed config, if the run has one at one of these ZeRO stages."""
        return self.setup.deepspeed if self.settings.zero_stage in stages else None

    @property
    def trainer_json(self) -> DeepSpeedConfig | None:
        """The user's own DeepSpeed JSON, if a Trainer will complete it."""
        config = self.setup.deepspeed
        return config if config and config.source == "json" and not config.no_trainer else None

    def knows(self, setting: str) -> bool:
        """Whether a setting was stated, or is a default that the run will really have."""
        origin = self.origin(setting)
        return origin.stated or (origin.kind == "default" and self.setup.complete)

    @property
    def on_one_gpu(self) -> bool:
        return self.settings.gpus == 1 and self.origin("gpus").stated

    def accumulation(self) -> int:
        """The gradient accumulation steps. The rule is skipped if they are not known."""
        steps = self.settings.gradient_accumulation_steps
        if steps == 1 and not self.knows("gradient_accumulation_steps"):
            raise MissingInput("--gradient_accumulation_steps")
        return steps

    def reentrant(self) -> Sourced:
        """Whether checkpointing is reentrant. The value is None if an unknown release decides."""
        names = [
            f"{kind}_checkpointing_kwargs.use_reentrant" for kind in ("activation", "gradient")
        ]
        by_default: bool | None = True
        if self.setup.framework == "llamafactory":
            names = ["use_reentrant_gc"]
        elif self.setup.framework == "swift":
            by_default = self.settings.engine != "ddp"
        elif self.setup.framework in ("trainer", "trl"):
            by_default = self.transformers.within(fixed="5.0.0")
        stated = self.arguments.find(values.switch, *names)
        return stated or Sourced(by_default, self.origin("gradient_checkpointing"))

    def model(self) -> ModelSizes:
        """The model's sizes. The rule is skipped if they are not known."""
        if self.model_sizes is None:
            raise MissingInput("--model")
        return self.model_sizes


def error_if(affected: bool | None) -> Severity:
    """An error if the run is known to be affected by a fault, and otherwise a warning."""
    return "error" if affected else "warning"


@dataclass(frozen=True)
class Rule:
    id: str
    #: When it fires and what goes wrong, for the list of rules.
    summary: str
    fix: str
    evidence: tuple[str, ...]
    check: Check


#: Every rule by its id. Importing `rules/` fills it.
DECLARED: dict[str, Rule] = {}


def rule(summary: str, fix: str, *evidence: str) -> Callable[[Check], Rule]:
    """Declare a function as a rule. `evidence` are links to public reports of the fault."""

    def declare(check: Check) -> Rule:
        id = check.__name__.replace("_", "-")
        DECLARED[id] = Rule(id, summary, fix, evidence, check)
        return DECLARED[id]

    return declare
