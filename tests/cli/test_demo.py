"""`minimoment demo`, with a shorter run and one model to plan."""

import re

import pytest
from typer.testing import CliRunner

from minimoment.cli import app
from minimoment.tools import demo


@pytest.mark.slow
def test_it_shows_the_same_weights_from_less_memory(monkeypatch):
    monkeypatch.setattr(demo, "STEPS", 2)
    monkeypatch.setitem(demo._SMALL_LLAMA, "num_hidden_layers", 6)
    monkeypatch.setattr(demo, "LARGE_MODELS", {"Llama-3-8B": demo.LARGE_MODELS["Llama-3-8B"]})
    done = CliRunner().invoke(app, ["demo"])
    assert done.exit_code == 0, done.output
    assert max(map(len, done.stdout.splitlines())) <= 80
    as_it_is, fit, least = (int(share) for share in re.findall(r"iB +(\d+)%", done.stdout))
    assert least < fit < 50 < as_it_is
    assert float(re.search(rf"{demo.FIT} .* (\S+)\n", done.stdout)[1]) < 1e-3
    assert re.search(rf"{demo.LEAST} +7\.3 +25\.2", done.stdout)
