"""The sample set-ups, and short ways to read one."""

import shutil
from pathlib import Path

import pytest

from minimoment.tools.runconfig import read_setup, split_words

SAMPLES = Path(__file__).parent / "setups"
NAMES = sorted(path.name for path in SAMPLES.iterdir())


@pytest.fixture(autouse=True)
def _among_the_samples(tmp_path, monkeypatch):
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def read(*words):
    return read_setup(*split_words(words))


def assert_settings(setup, **expected):
    assert {name: getattr(setup.settings, name) for name in expected} == expected


def doubts(setup):
    """The keys that stand in the way of a "fits"."""
    return [item.origin.key for item in setup.not_understood if item.could_change_memory]


def reading(text, name="file"):
    Path(name).write_text(text, encoding="utf-8")
    return read(name)
