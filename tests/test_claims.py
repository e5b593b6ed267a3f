"""Each command of the README and the guides gives, as written, the figure beside it."""

import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from minimoment.cli import app
from minimoment.tools import demo
from minimoment.tools.plan.changes import ChangeSearch
from minimoment.tools.plan.job import build_job
from minimoment.tools.plan.planner import make_plan
from minimoment.tools.runconfig import read_setup
from tests.tools.plan.host import large_host  # noqa: F401
from tests.tools.plan.known import known_model

pytestmark = pytest.mark.slow
ROOT, GIB = Path(__file__).parents[1], 2**30


@pytest.fixture(autouse=True)
def _beside_the_model(tmp_path, monkeypatch):
    known_model(tmp_path, "Llama-3-8B")
    monkeypatch.chdir(tmp_path)


def page(name):
    return (ROOT / name).read_text("utf-8")


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page(name), re.DOTALL | re.MULTILINE)


def planned(command, script):
    """`script` has what train.py sets by itself. All else keeps the Trainer's default."""
    text = command.replace("train.py", f"train.py --model_name_or_path Llama-3-8B {script}")
    Path("train.sh").write_text(text)
    plan = make_plan(build_job(read_setup(["train.sh"])))
    assert not plan.not_understood
    return plan


def test_the_readmes_plans_are_the_demos():
    rows = re.findall(r"^\|[^|]*((?:\|[ \d.]+){4})\|$", page("README.md"), re.MULTILINE)
    expected = [
        [f"{size / GIB:.1f}" for plan in row for size in (plan.needed, plan.host_needed) if size]
        for row in demo.plan_large().values()
    ]
    assert [re.findall(r"[\d.]+", row) for row in rows] == expected
    assert f"offload=true,{demo.LEAST_OPTIONS} train.py" in page("README.md")


def one_card_command(name):
    (command,) = (x for x in blocks(name, "sh") if re.match(r"(?s)minimoment run.*layerwise", x))
    return command


def test_the_one_card_command():
    command = one_card_command(name := "docs/one-card.md")
    plan = planned(command, "--torch_dtype float32 --max_length 4096")
    without = planned(f"python {command[command.index('train.py') :]}", "--max_length 4096")
    figures = [f"{size / GIB:.1f}" for size in (plan.needed, without.needed, plan.host_peak)]
    assert figures == re.findall(r"\*\*([\d.]+) GiB\*\*", page(name))


def test_the_one_card_guides_other_modes():
    command, text = one_card_command("docs/one-card.md"), page("docs/one-card.md")
    plan = planned(command.replace("=true", "=true,clip=predicted"), "--max_length 4096")
    assert f"so far. | {plan.host_peak / GIB:.1f} GiB" in text
    plan = planned(command.replace("layerwise", "step_in_backward"), "--max_length 1024")
    assert f"{plan.needed / GIB:.1f} GiB of the card and nothing" in text
    assert plan.host_peak == 0


@pytest.mark.parametrize("name", ["docs/one-card.md", "docs/planning.md"])
def test_a_guide_shows_what_its_commands_print(name, monkeypatch):
    if "one-card" in name:  # It leaves out the table of optimizers, which takes six plans more.
        monkeypatch.setattr(ChangeSearch, "full_training", lambda _: [])
    for block in blocks(name, "(?:sh|yaml)"):
        if file := re.match(r"# (train\.\w+)\n", block):
            Path(file[1]).write_text(block)
    for block in blocks(name, "json"):
        Path("zero2.json").write_text(block)
    shown = "".join(blocks(name, "(?:console|text)")).split("$ minimoment ")[1:]
    assert shown
    for command, _, output in (each.partition("\n") for each in shown):
        printed = " ".join(CliRunner().invoke(app, shlex.split(command)).stdout.split())
        for line in output.splitlines():
            words = " ".join(re.sub("[█░─]|^\\.\\.\\.$", "", line).split())
            assert words in re.sub(" ?[█░─]+", "", printed)
