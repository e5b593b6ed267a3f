"""Applying every rule to a set-up."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import get_args

from minimoment.core.errors import InputError, nearest
from minimoment.doctor.model import find_shape
from minimoment.doctor.rule import Needs, RunCase, Severity
from minimoment.doctor.rules import RULES
from minimoment.doctor.versions import Release, find_releases
from minimoment.runconfig import Setup
from minimoment.runconfig.origins import brief, printable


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
    """`findings` has the gravest first. `skipped` has the flag that each undecided rule needs."""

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
    findings, skipped = [], {}
    for rule in RULES.values():
        try:
            for problem in rule.check(case) if rule.id not in ignore else ():
                message, fix = printable(problem.message), printable(problem.fix or rule.fix)
                severity, where = problem.severity, str(problem.where)
                findings.append(Finding(rule.id, severity, where, message, fix, rule.evidence))
        except Needs as needed:
            skipped[rule.id] = str(needed)
    findings.sort(key=lambda finding: get_args(Severity).index(finding.severity))
    return Report(findings, skipped, releases)
