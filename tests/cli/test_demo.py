"""`minimoment demo`, with a shorter run and a shallower model to plan."""

import re

import pytest
from typer.testing import CliRunner

from minimoment.cli import app
from minimoment.tools import demo


@pytest.mark.slow
def test_it_shows_the_same_loss_from_less_memory(monkeypatch):
    monkeypatch.setattr(demo, "STEPS", 4)
    monkeypatch.setitem(demo._LLAMA_3_8B, "num_hidden_layers", 4)
    done = CliRunner().invoke(app, ["demo"])
    assert done.exit_code == 0, done.output
    assert max(map(len, done.stdout.splitlines())) <= 80
    losses = [float(loss) for loss in re.findall(r"-> (\S+)", done.stdout)]
    assert losses == pytest.approx([losses[0]] * 3, abs=0.1)
    shares = [int(share) for share in re.findall(r"iB +(\d+)%", done.stdout)]
    for adamw, factored, in_backward in (shares[:3], shares[3:]):
        assert in_backward < 50 < adamw
        assert in_backward < factored < 70
