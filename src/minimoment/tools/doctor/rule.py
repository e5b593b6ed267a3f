"""What a rule is made of.

A rule is a function under `@rule`, in any module of `rules/`. It looks at a `RunCase` and yields a
`Problem` for each thing that is wrong. Its name, with hyphens, is the id that users see:

    @rule("The batch is one sequence.", "Raise it.", "https://example.org/why")
    def tiny_batch(case: RunCase) -> Problems:
        if case.settings.batch_size == 1:
            yield Problem("note", case.origin("batch_size"), "Each step sees one sequence.")
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from minimoment.tools.doctor.model import ModelSizes
from minimoment.tools.doctor.versions import Release
from minimoment.tools.runconfig import DeepSpeedConfig, Origin, Setup
from minimoment.tools.runconfig.hardware import card_of

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Problem:
    """`message` says what will happen. `fix` is only needed where it differs from the rule's."""

    severity: Severity
    where: Origin
    message: str
    fix: str = ""


Problems = Iterator[Problem]
Check = Callable[["RunCase"], Problems]


class Needs(Exception):
    """Raised by a rule that cannot be decided without the flag or the package that it names."""


class RunCase:
    """A set-up, with the releases that it will run on."""

    def __init__(
        self, setup: Setup, releases: dict[str, Release], shape: ModelSizes | None
    ) -> None:
        self.setup, self.settings, self.arguments = setup, setup.settings, setup.arguments
        self.deepspeed, self.transformers = releases["deepspeed"], releases["transformers"]
        self.releases, self.shape, self.card = releases, shape, card_of(setup.settings)

    def release(self, library: str) -> Release:
        """For a fault that takes old and new releases together.

        Once `--versions` shows that the run is elsewhere, what is installed here rules nothing out.
        """
        elsewhere = any(r.given and r.text and not r.is_here for r in self.releases.values())
        return self.releases[library].unless_given() if elsewhere else self.releases[library]

    def origin(self, setting: str) -> Origin:
        return self.setup.origins[setting]

    def at_stage(self, *stages: int) -> DeepSpeedConfig | None:
        """The DeepSpeed config, if the run has one at one of these ZeRO stages."""
        return self.setup.deepspeed if self.settings.zero_stage in stages else None

    @property
    def trainer_json(self) -> DeepSpeedConfig | None:
        """The user's own DeepSpeed JSON, if a Trainer will complete it."""
        config = self.setup.deepspeed
        return config if config and config.source == "json" and not config.raw else None

    def knows(self, setting: str) -> bool:
        """Whether a setting was stated, or is a default that the run will really have."""
        origin = self.origin(setting)
        return origin.stated or (origin.kind == "default" and self.setup.complete)

    @property
    def on_one_gpu(self) -> bool:
        return self.settings.gpus == 1 and self.origin("gpus").stated

    def accumulation(self) -> int:
        steps = self.settings.gradient_accumulation_steps
        if steps == 1 and not self.knows("gradient_accumulation_steps"):
            raise Needs("--gradient_accumulation_steps")
        return steps

    def model(self) -> ModelSizes:
        if self.shape is None:
            raise Needs("--model")
        return self.shape


def certain(affected: bool | None) -> Severity:
    """A fault is an error where the release is known to have it, and else only a warning."""
    return "error" if affected else "warning"


@dataclass(frozen=True)
class Rule:
    id: str
    #: When it fires and what goes wrong, for the list of rules.
    summary: str
    fix: str
    evidence: tuple[str, ...]
    check: Check


DECLARED: dict[str, Rule] = {}


def rule(summary: str, fix: str, *evidence: str) -> Callable[[Check], Rule]:
    def declare(check: Check) -> Rule:
        id = check.__name__.replace("_", "-")
        DECLARED[id] = Rule(id, summary, fix, evidence, check)
        return DECLARED[id]

    return declare
