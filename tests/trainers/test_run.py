"""`minimoment run` and `register()`, in fresh interpreters.

Where only the mechanism is under test, a few lines stand in for the slow import of transformers.
"""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from tests.ranks import free_port

FRAMEWORKS = ("torch", "transformers", "accelerate", "deepspeed", "paddle", "numba")
STAND_IN = """
from enum import Enum
class OptimizerNames(str, Enum):
    SGD = "sgd"
class TrainingArguments:
    def __post_init__(self): ...
"""
NAMES_ARE_KNOWN = """
from transformers.training_args import OptimizerNames
print("known:", OptimizerNames("adamw_mini").value)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "transformers").mkdir()
    (tmp_path / "transformers/__init__.py").touch()
    (tmp_path / "transformers/training_args.py").write_text(STAND_IN)
    (tmp_path / "names.py").write_text(NAMES_ARE_KNOWN)
    return tmp_path


def python(folder, *arguments, status=0, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, done.stderr[-4000:]
    return done


def run(folder, *arguments, **more):
    return python(folder, "-m", "minimoment", "run", *arguments, **more)


@pytest.mark.parametrize("program", [["work/train.py"], ["-m", "work.train"]])
def test_a_program_sees_what_it_would_under_python(tmp_path, program):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/train.py").write_text(
        textwrap.dedent(f"""
        import json, sys
        loaded = [name for name in {FRAMEWORKS} if name in sys.modules]
        main = sys.modules["__main__"].__file__
        print(json.dumps([__name__, __file__, main, __package__, sys.argv, sys.path, loaded]))
        sys.exit(7)
        """)
    )
    words = ["--help", "-m", "x", "--", "--optim_args", "a=1, b=2", "", "--version"]
    expected = json.loads(python(tmp_path, *program, *words, status=7).stdout)
    assert json.loads(run(tmp_path, *program, *words, status=7).stdout) == expected
    assert expected[-1] == []


def test_a_launchers_local_rank_goes_to_the_script(tmp_path):
    (tmp_path / "train.py").write_text("import sys; print(sys.argv[1:])")
    done = python(tmp_path, "-m", "minimoment", "--local_rank=1", "run", "train.py", "x")
    assert done.stdout == "['--local_rank=1', 'x']\n"


def test_a_failure_has_pythons_own_traceback(tmp_path):
    (tmp_path / "train.py").write_text("def load():\n    raise EOFError('cut short')\nload()")
    assert (
        run(tmp_path, "train.py", status=1).stderr == python(tmp_path, "train.py", status=1).stderr
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.py"], "no script or command named 'missing.py'"),
        (["-m", "missing.train"], "no module named 'missing.train'"),
        (["train.sh"], "minimoment run bash train.sh"),
        (["misspelt.py"], "Did you mean moments?"),
    ],
)
def test_bad_input_is_one_line_and_status_2(folder, words, message):
    (folder / "train.sh").write_text("python train.py")
    (folder / "misspelt.py").write_text(
        "from transformers.training_args import TrainingArguments as A\n"
        "A.optim, A.optim_args = 'adamw_mini', 'moment=fp8'\n"
        "A().__post_init__()"
    )
    (line,) = run(folder, *words, status=2).stderr.splitlines()
    assert message in line


def test_grandchildren_get_the_names_and_keep_their_sitecustomize(folder):
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text("print('their own')")
    (folder / "train.sh").write_text(f'"{sys.executable}" names.py && exit 5')
    output = run(
        folder, "bash", "train.sh", status=5, PYTHONPATH=str(folder / "site"), PYTHONUNBUFFERED="1"
    )
    assert output.stdout.splitlines() == ["their own", "their own", "known: adamw_mini"]


@pytest.mark.slow
@pytest.mark.parametrize("outside", [True, False], ids=["run torchrun", "torchrun -m minimoment"])
def test_ranks_get_the_names(folder, outside):
    flags = f"--nproc_per_node 2 --master_addr 127.0.0.1 --master_port {free_port()}".split()
    if outside:
        done = run(folder, "torchrun", *flags, "names.py")
    else:
        done = python(
            folder, "-m", "torch.distributed.run", *flags, "-m", "minimoment", "run", "names.py"
        )
    assert done.stdout.count("adamw_mini") == 2


def test_importing_patches_nothing_and_register_works_late_and_twice(folder):
    script = f"""
        import os, sys
        before = list(sys.meta_path), dict(os.environ)
        import minimoment as mm, minimoment.trainers
        from transformers.training_args import OptimizerNames, TrainingArguments
        assert before == (sys.meta_path, dict(os.environ)) and len(OptimizerNames) == 1
        mm.register()
        once = list(sys.meta_path), TrainingArguments.__post_init__, list(OptimizerNames)
        mm.register()
        assert once == (sys.meta_path, TrainingArguments.__post_init__, list(OptimizerNames))
        assert before[1] == dict(os.environ)
        assert [name for name in {FRAMEWORKS} if name in sys.modules] == ["transformers"]
        import names
    """
    assert python(folder, "-c", textwrap.dedent(script)).stdout == "known: adamw_mini\n"


def test_a_release_that_we_cannot_patch_is_named(folder):
    (folder / "transformers/__init__.py").write_text("__version__ = '9.0'")
    (folder / "transformers/training_args.py").write_text("")
    error = run(folder, "names.py", status=2).stderr
    assert "transformers 9.0" in error
    assert "use_optimizer" in error


def test_a_module_is_patched_again_when_it_is_reloaded(folder):
    script = """
        import importlib, minimoment
        minimoment.register()
        import transformers.training_args as module
        for _ in range(2):
            importlib.reload(module).OptimizerNames("adamw_mini")
            assert not hasattr(module.TrainingArguments.__post_init__.__wrapped__, "__wrapped__")
        import names
    """
    assert python(folder, "-c", textwrap.dedent(script)).stdout == "known: adamw_mini\n"


@pytest.mark.slow
def test_a_torch_that_is_imported_later_is_patched(tmp_path):
    script = """
        import minimoment as mm
        mm.register()
        import torch
        weight = torch.ones(2, 2, requires_grad=True)
        groups = [{"params": [0], "minimoment_version": 1}]
        torch.optim.Optimizer.load_state_dict(
            None, {"state": {0: {"exp_avg": weight}}, "param_groups": groups}
        )
    """
    assert "minimoment convert" in python(tmp_path, "-c", textwrap.dedent(script), status=1).stderr
