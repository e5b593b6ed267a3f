"""Applies every rule to a set-up. `minimoment doctor`, `plan` and `report` call it."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace

from minimoment.core.errors import InputError, choices_hint
from minimoment.tools.doctor.model import find_model_sizes
from minimoment.tools.doctor.rule import MissingInput, Problem, Rule, RunCase
from minimoment.tools.doctor.rules import RULES
from minimoment.tools.doctor.versions import TITLES, Release, find_releases
from minimoment.tools.findings import SEVERITIES, Finding, has_error
from minimoment.tools.runconfig import Setup
from minimoment.tools.runconfig.origins import printable, short_repr

_ONLY_IF_INSTALLED = (
    "That holds for what is installed here: name the run's own releases with --versions."
)


@dataclass(frozen=True)
class Report:
    """The result of `examine`.

    Attributes:
        findings: The most severe come first.
        skipped: For each rule that could not be decided, the flag or package that it needs.
        releases: The library releases that the rules assumed.
    """

    findings: list[Finding]
    skipped: dict[str, str]
    releases: dict[str, Release]

    @property
    def failed(self) -> bool:
        return has_error(self.findings)


def examine(setup: Setup, versions: str = "", ignore: Collection[str] = ()) -> Report:
    """Apply every rule except those in `ignore`. `versions` is as in "deepspeed=0.12.6"."""
    for name in ignore:
        if name not in RULES:
            raise InputError(
                f"--ignore: no rule is called {short_repr(name)}. {choices_hint(name, RULES)}"
            )
    releases = find_releases(versions)
    model_sizes = find_model_sizes(setup)
    case = RunCase(
        setup.with_model(model_sizes.hidden, model_sizes.dtype) if model_sizes else setup,
        releases,
        model_sizes,
    )
    is_recipe = _is_recipe(setup)

    findings, skipped = [], {}
    for rule in RULES.values():
        if rule.id in ignore:
            continue
        try:
            for problem in _check_recipe(rule, case) if is_recipe else rule.check(case):
                findings.append(_to_finding(rule, problem))
        except MissingInput as needed:
            skipped[rule.id] = printable(str(needed))
    findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))
    listed = {
        name: release for name, release in releases.items() if name in TITLES or release.given
    }
    return Report(findings, skipped, listed)


def blocking_errors(setup: Setup) -> list[str]:
    """The ids of the rules that find an error, which would stop or spoil the run.

    Two rules are left out: the one about the GPU's features, and the one that imports DeepSpeed.
    """
    findings = examine(setup, ignore=("card-lacks-feature", "deepspeed-refuses")).findings
    return list(dict.fromkeys(finding.rule for finding in findings if finding.severity == "error"))


def _to_finding(rule: Rule, problem: Problem) -> Finding:
    return Finding(
        rule=rule.id,
        severity=problem.severity,
        origin=str(problem.where),
        message=printable(problem.message),
        fix=printable(problem.fix or rule.fix),
        evidence=rule.evidence,
    )


def _is_recipe(setup: Setup) -> bool:
    """Whether the set-up is a file of training arguments with no launch script.

    People share such files, so the run may well use other releases than those installed here.
    """
    kinds = set(setup.files.values())
    return "script" not in kinds and bool(kinds - {"deepspeed", "accelerate", "model"})


def _check_recipe(rule: Rule, case: RunCase) -> list[Problem]:
    """Apply a rule, and lower to a warning each error that only the installed releases cause."""
    problems = list(rule.check(case))
    if not any(problem.severity == "error" for problem in problems):
        return problems

    # Apply the rule again, knowing only the releases that the user has named.
    given_releases = {name: release.unless_given() for name, release in case.releases.items()}
    certain_origins = []
    with suppress(MissingInput):
        rechecked = rule.check(RunCase(case.setup, given_releases, case.model_sizes))
        certain_origins = [problem.where for problem in rechecked if problem.severity == "error"]

    for index, problem in enumerate(problems):
        if problem.severity == "error" and problem.where not in certain_origins:
            message = f"{problem.message} {_ONLY_IF_INSTALLED}"
            problems[index] = replace(problem, severity="warning", message=message)
    return problems
