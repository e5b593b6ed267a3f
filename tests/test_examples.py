"""Every example runs as its docstring says, and learns."""

import re
import subprocess
import sys

import pytest

from tests import ranks

pytestmark = pytest.mark.slow
EXAMPLES = ranks.ROOT / "examples"


def python(*arguments, cwd=None):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def assert_learns(output):
    losses = [float(x) for x in re.findall(r"\bloss(?:':)? '?(\d+\.\d+)", output)]
    assert len(losses) == 20
    assert losses[-1] < 0.8 * losses[0]


def test_plain_loop():
    assert_learns(python(EXAMPLES / "plain_loop.py"))


def test_trainer_script_under_minimoment_run(tmp_path):
    assert "minimoment" not in (EXAMPLES / "hf_trainer.py").read_text().split('"""')[2]
    flags = "--output_dir out --max_steps 20 --learning_rate 3e-3 --logging_steps 1 --use_cpu"
    ours = "--optim adamw_mini --optim_args moments=fp8,master_bits=24"
    command = ["-m", "minimoment", "run", EXAMPLES / "hf_trainer.py", *f"{flags} {ours}".split()]
    output = python(*command, cwd=tmp_path)
    assert_learns(output)
    assert "trained with AdamMini" in output


@pytest.mark.parametrize("example", ["deepspeed_zero.py", "fsdp2.py"])
def test_on_two_ranks(example):
    assert_learns(ranks.launch(2, EXAMPLES / example))
