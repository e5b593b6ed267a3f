"""A pytest plugin with which several processes share one list of tests.

A process claims a test before it runs it. So a crash or a hang costs one test, and a new process
goes on with those that are left.
"""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import pytest

_reports: list[Any] = []
_uncollected: list[Any] = []


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--claims", type=Path, help="A folder that the processes share.")
    parser.addoption("--outcomes", type=Path, help="The JSON Lines file that they add to.")


def pytest_runtestloop(session: pytest.Session) -> bool:
    claims, outcomes = session.config.option.claims, session.config.option.outcomes

    def record(test: str, outcome: str, message: str = "") -> None:
        with outcomes.open("ab", buffering=0) as file:  # One write, so that lines stay whole.
            line = {"test": test, "outcome": outcome, "message": message[-4000:]}
            file.write(f"{json.dumps(line)}\n".encode())

    def claim(name: str) -> bool:
        try:
            (claims / name).mkdir()
        except FileExistsError:
            return False
        return True

    items = _breadth_first(session.items)
    if claim("list"):
        for item in items:
            record(item.nodeid, "not run")
        for report in _uncollected:
            record(report.nodeid, report.outcome, report.longreprtext)
    for number, item in enumerate(items):
        if not claim(str(number)):
            continue
        record(item.nodeid, "unfinished")
        _reports.clear()
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        worst = max(_reports, key=lambda report: (report.failed, report.skipped))
        record(item.nodeid, worst.outcome, worst.longreprtext)
        if worst.failed and session.config.getoption("gpu", False):
            import torch

            # After an illegal GPU access this raises and ends the process. Later tests would fail.
            torch.cuda.synchronize()
    session.testsfailed = 0  # The exit status is about the process. The tests have their records.
    return True


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    _reports.append(report)


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if not report.passed:
        _uncollected.append(report)


def _breadth_first(items: list[pytest.Item]) -> list[pytest.Item]:
    """Put every test's first case before any test's second, because the time may run out."""
    seen: Counter[str] = Counter()
    turns = {}
    for item in items:
        function = item.nodeid.partition("[")[0]
        seen[function] += 1
        turns[item] = seen[function]
    return sorted(items, key=turns.__getitem__)
