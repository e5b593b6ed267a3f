"""`--optim`, `--optim_args` and `--dtype` before the program, and the line on the optimizer.

`make test-trainers` also runs this on transformers 4.
"""

import os
import sys

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, modeling_utils

import minimoment as mm
from minimoment.core.errors import InputError
from minimoment.trainers import first_step, request, torch_optim, use_optimizer
from minimoment.trainers.transformers import patch_models
from tests.logs import said
from tests.models import tiny_qwen2
from tests.trainers.common import arguments, stepping, train, trainer_for
from tests.trainers.test_run import run

OURS = "Optimizer: minimoment.AdamFactored, moments=bf16, master_bits=32"
TORCHS = "Optimizer: torch.optim.adamw.AdamW, which is not one of minimoment's"


@pytest.fixture
def under_run(monkeypatch):
    """Makes this process one that `minimoment run OPTIONS WORDS` has started."""
    mm.register()
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(sys, "orig_argv", ["python"])
    monkeypatch.setattr(first_step, "progress", first_step.Progress())
    loading = vars(transformers.PreTrainedModel)["from_pretrained"]
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", loading)

    def begin(words="train.py", **options):
        request.store(request.Request(**options, words=words.split()))
        patch_models(modeling_utils)

    return begin


def script(folder, model=None, **settings):
    return trainer_for(
        arguments(folder, **{"optim": "adamw_torch", "max_steps": 1, **settings}), model
    )


def assert_refused_before_a_step(trainer, message):
    with stepping() as seen, pytest.raises(InputError, match=message):
        trainer.train()
    assert not seen


@pytest.mark.parametrize(
    ("options", "in_script", "moments"),
    [
        ({}, {}, "bf16"),
        ({"optim_args": "moments=fp8"}, {"optim": "adamw_mini", "optim_args": "seed=1"}, "fp8"),
        ({}, {"optim": "adamw_mini", "optim_args": "moments=fp8"}, "fp8"),
        ({}, {"optim_args": "moments=fp8"}, "fp8"),
        ({"optim_args": ""}, {"optim_args": "moments=fp8"}, "bf16"),
        ({}, {"optim": "galore_adamw", "optim_args": "rank=8"}, "bf16"),
    ],
)
def test_options_override_the_script(options, in_script, moments, under_run, tmp_path, caplog):
    under_run(optim="adamw_factored", **options)
    assert type(train(script(tmp_path, **in_script))) is mm.AdamFactored
    assert said(caplog) == [OURS.replace("bf16", moments)]


@pytest.mark.parametrize(
    "choose",
    [
        lambda trainer: setattr(trainer.args, "optim", "sgd"),
        lambda trainer: trainer.args.set_optimizer("adafactor"),
        lambda trainer: use_optimizer(trainer, "adamw_mini"),
    ],
)
def test_they_override_a_later_choice_too(choose, under_run, tmp_path):
    under_run(optim="adamw_factored", optim_args="step_in_backward=true")
    choose(trainer := script(tmp_path))
    assert type(train(trainer)) is mm.AdamFactored


def test_the_trainers_own_names_give_a_baseline(under_run, tmp_path, caplog):
    under_run(optim="adamw_torch")
    assert type(train(script(tmp_path, optim="adamw_mini"))) is torch.optim.AdamW
    assert said(caplog) == [TORCHS]


@pytest.mark.parametrize(("rank", "lines"), [("0", [TORCHS]), ("1", [])])
def test_any_run_says_once_which_optimizer_steps(rank, lines, under_run, tmp_path, caplog):
    under_run()
    trainers = [script(tmp_path) for _ in range(2)]
    os.environ["RANK"] = rank
    for trainer in trainers:
        trainer.train()
    assert said(caplog) == lines


def test_a_script_may_hand_the_flag_to_use_optimizer(under_run, tmp_path, caplog):
    under_run("train.py --optim adamw_factored")
    use_optimizer(trainer := script(tmp_path), "adamw_factored")
    assert type(train(trainer)) is mm.AdamFactored
    assert said(caplog) == [OURS]


@pytest.mark.parametrize(
    ("words", "in_script", "command"),
    [
        ("t.py --optim adamw_factored -v", {}, "--optim adamw_factored t.py -v"),
        (
            "-m t --optim=adamw_mini --optim_args seed=1",
            {"optim": "adamw_factored"},
            "--optim adamw_mini --optim_args seed=1 -m t",
        ),
        ("t.py --optim_args seed=1", {"optim": "adamw_mini"}, "--optim_args seed=1 t.py"),
        ("torchrun t.py a.yaml optim=adam_mini", {}, "--optim adam_mini torchrun t.py a.yaml"),
    ],
)
def test_a_flag_that_the_program_ignores_is_an_error(
    words, in_script, command, under_run, tmp_path
):
    under_run(words)
    assert_refused_before_a_step(script(tmp_path, **in_script), f": minimoment run {command}$")


def test_so_is_one_within_a_shell_script(under_run, tmp_path):
    under_run("bash train.sh")
    sys.orig_argv += ["train.py", "--optim", "adamw_factored"]
    assert_refused_before_a_step(script(tmp_path), "run --optim adamw_factored bash train.sh$")


def test_a_flag_that_the_program_reads_works_as_ever(under_run, tmp_path, caplog):
    under_run("train.py --optim adamw_factored --optim_args seed=1")
    train(script(tmp_path, optim="adamw_factored", optim_args="seed=1,moments=bf16"))
    assert said(caplog) == [OURS]


def test_our_options_need_our_optimizer(under_run, tmp_path):
    under_run(optim_args="moments=fp8")
    assert_refused_before_a_step(script(tmp_path), "Put --optim adamw_factored before")


def test_an_optimizer_that_the_script_builds_is_named(under_run, tmp_path):
    under_run(optim="adamw_factored")
    model = tiny_qwen2()
    own = torch.optim.SGD(model.parameters()), None
    assert_refused_before_a_step(trainer_for(arguments(tmp_path), model, optimizers=own), "SGD")


@pytest.mark.parametrize("in_script", [{}, {"dtype": torch.float32}, {"torch_dtype": "auto"}])
def test_dtype_is_that_of_the_loaded_weights(in_script, under_run, tmp_path, caplog):
    tiny_qwen2().save_pretrained(tmp_path)
    under_run(optim="adamw_factored", dtype="bf16")
    if "dtype" in in_script and transformers.__version__ < "4.56":
        pytest.skip("this release has only torch_dtype")
    model = AutoModelForCausalLM.from_pretrained(tmp_path, **in_script)
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
    script(tmp_path, model).train()
    assert said(caplog) == [OURS]
    script(tmp_path, model.float()).train()
    assert "has cast most of them to float32" in said(caplog)[1]


def test_dtype_is_refused_for_a_model_that_is_not_loaded(under_run, tmp_path):
    under_run(dtype="bfloat16")
    assert_refused_before_a_step(script(tmp_path), "made its float32 model in another way")


def test_a_loop_of_its_own_is_told_of_or_refused(under_run, caplog):
    optimizer = torch.optim.AdamW([torch.nn.Parameter(torch.ones(2))])
    optimizer.register_step_pre_hook(torch_optim._before_step)
    under_run(optim="adamw_factored")
    with pytest.raises(InputError, match=r"AdamW, which it has built itself.*AdamFactored\(model"):
        optimizer.step()
    del os.environ[request.VARIABLE]
    under_run()
    optimizer.step(), optimizer.step()
    assert said(caplog) == [TORCHS]


def test_a_run_around_another_overrides_it(under_run):
    under_run("bash train.sh", optim="adamw_factored")
    under_run(optim="adamw_mini", dtype="FP16")
    words = ["bash", "train.sh"]
    assert request.current() == request.Request("adamw_factored", None, "float16", words)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--dtype", "bfloat"], "Did you mean bfloat16?"),
        (["--optim", "adamw_factord"], "Did you mean adamw_factored?"),
        (["--optim", "adamw_factored", "--optim_args", "moment=fp8"], "Did you mean moments?"),
    ],
)
def test_a_slip_is_refused_before_the_program_starts(options, message, tmp_path):
    (tmp_path / "train.py").write_text("print('started')")
    done = run(tmp_path, *options, "train.py", status=2)
    assert message in done.stderr
    assert not done.stdout


def test_the_help_recommends_an_optimizer(tmp_path):
    assert "minimoment run --optim adamw_factored" in run(tmp_path, "--help").stdout


@pytest.mark.slow
def test_a_child_with_a_loop_of_its_own_cannot_ignore_our_name(tmp_path):
    (tmp_path / "train.py").write_text("import torch; torch.optim.SGD([torch.ones(1)]).step()")
    done = run(tmp_path, sys.executable, "train.py", "--optim", "adamw_factored", status=1)
    assert "adamw_factored was asked for, but the program is about to step with" in done.stderr
