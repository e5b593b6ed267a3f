"""Applying every rule to a set-up."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import get_args

from minimoment.core.errors import InputError, nearest
from minimoment.tools.doctor.model import find_shape
from minimoment.tools.doctor.rule import Needs, Problems, Rule, RunCase, Severity
from minimoment.tools.doctor.rules import RULES
from minimoment.tools.doctor.versions import TITLES, Release, find_releases
from minimoment.tools.runconfig import Setup
from minimoment.tools.runconfig.origins import brief, printable

_IF_HERE = "That holds for what is installed here: name the run's own releases with --versions."


@dataclass(frozen=True)
class Finding:
    rule: str
    severity: Severity
    where: str
    message: str
    fix: str
    evidence: tuple[str, ...]


@dataclass(frozen=True)
class Report:
    """`findings` has the gravest first. `skipped` has what each undecided rule needs."""

    findings: list[Finding]
    skipped: dict[str, str]
    releases: dict[str, Release]

    @property
    def failed(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)


def examine(setup: Setup, versions: str = "", ignore: Collection[str] = ()) -> Report:
    """Apply the rules, but for those in `ignore`. `versions` is as in "deepspeed=0.12.6"."""
    for name in ignore:
        if name not in RULES:
            raise InputError(f"--ignore: no rule is called {brief(name)}. {nearest(name, RULES)}")
    releases = find_releases(versions)
    shape = find_shape(setup)
    case = RunCase(setup.with_model(shape.hidden, shape.dtype) if shape else setup, releases, shape)
    apply = _on_recipe if _is_recipe(setup) else lambda rule, case: rule.check(case)
    findings, skipped = [], {}
    for rule in RULES.values():
        try:
            for problem in apply(rule, case) if rule.id not in ignore else ():
                message, fix = printable(problem.message), printable(problem.fix or rule.fix)
                severity, where = problem.severity, str(problem.where)
                findings.append(Finding(rule.id, severity, where, message, fix, rule.evidence))
        except Needs as needed:
            skipped[rule.id] = printable(str(needed))
    findings.sort(key=lambda finding: get_args(Severity).index(finding.severity))
    named = {name: each for name, each in releases.items() if name in TITLES or each.given}
    return Report(findings, skipped, named)


def blocking_errors(setup: Setup) -> list[str]:
    """The rules that find an error, but for the card's and the one that starts DeepSpeed."""
    findings = examine(setup, ignore=("card-lacks-feature", "deepspeed-refuses")).findings
    return list(dict.fromkeys(each.rule for each in findings if each.severity == "error"))


def _is_recipe(setup: Setup) -> bool:
    """Whether it is a file of arguments with no command. Those are shared, and run anywhere."""
    kinds = set(setup.files.values())
    return "script" not in kinds and bool(kinds - {"deepspeed", "accelerate", "model"})


def _on_recipe(rule: Rule, case: RunCase) -> Problems:
    """An error that rests on a release which is merely installed here becomes a warning."""
    problems = list(rule.check(case))
    if not any(problem.severity == "error" for problem in problems):
        return iter(problems)
    given = {name: release.unless_given() for name, release in case.releases.items()}
    sure = []
    with suppress(Needs):
        anywhere = rule.check(RunCase(case.setup, given, case.shape))
        sure = [problem.where for problem in anywhere if problem.severity == "error"]
    return (
        replace(problem, severity="warning", message=f"{problem.message} {_IF_HERE}")
        if problem.severity == "error" and problem.where not in sure
        else problem
        for problem in problems
    )
