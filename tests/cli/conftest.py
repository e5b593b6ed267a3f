import json
import sys

import pytest

from minimoment.cli import main


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("setups")


@pytest.fixture
def run_whole(monkeypatch, capfd, folder):
    """Run a command in `folder`. It gives the status, the output and the errors."""
    monkeypatch.chdir(folder)

    def call(*words):
        monkeypatch.setattr(sys, "argv", ["minimoment", *map(str, words)])
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code or 0, *capfd.readouterr()

    return call


@pytest.fixture
def no_other_optimizers(monkeypatch):
    """Leave out their table, which takes six plans more."""
    monkeypatch.setattr("minimoment.tools.plan.changes.ChangeSearch.full_training", lambda _: [])


@pytest.fixture
def run(run_whole):
    """The same. It gives the output, or the status and the error."""

    def call(*words):
        status, out, err = run_whole(*words)
        if status:
            return status, err
        return json.loads(out) if "--json" in words else out

    return call
