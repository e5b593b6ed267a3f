"""The real Trainer in one process. `make test-trainers` also runs this on transformers 4."""

import json
import pickle
import pickletools

import pytest
import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from transformers import HfArgumentParser, Seq2SeqTrainingArguments, Trainer, TrainingArguments

import minimoment as mm
from minimoment.core.errors import InputError
from minimoment.tools.profiling.memory import tensor_bytes
from minimoment.trainers import use_optimizer
from tests.models import seeded, tiny_qwen2
from tests.trainers.common import arguments, dataset, train, trainer_for, weights


@pytest.fixture(autouse=True)
def registered():
    mm.register()


def assert_identical(first, second):
    torch.testing.assert_close(weights(first.model), weights(second.model), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("optim", "cls"),
    [
        ("adamw_mini", "AdamMini"),
        ("adam_mini", "AdamMini"),
        ("adamw_16bit_moment", "AdamW"),
        ("adamw_factored", "AdamFactored"),
        ("muon_factored", "Muon"),
    ],
)
def test_the_flag_brings_the_class_and_all_of_the_trainers_numbers(tmp_path, optim, cls):
    options = "moments=fp8, master_bits=24"
    trainer = trainer_for(arguments(tmp_path, optim=optim, optim_args=options, max_steps=1))
    optimizer = train(trainer)
    assert type(optimizer) is getattr(mm, cls)
    decayed, exempt = optimizer.param_groups
    for group in decayed, exempt:
        assert (group["initial_lr"], group["betas"], group["eps"]) == (3e-3, (0.8, 0.95), 1e-5)
        assert (group["moments"], group["master_bits"]) == ("fp8", 24)
    assert (decayed["weight_decay"], exempt["weight_decay"]) == (0.1, 0.0)
    assert set(decayed["param_names"]) == set(trainer.get_decay_parameter_names(trainer.model))


def test_heads_are_read_from_the_model(tmp_path):
    rows = trainer_for(arguments(tmp_path)).create_optimizer().describe()
    blocks = {row.name: row.blocks for row in rows}
    assert [blocks[f"model.layers.0.self_attn.{x}_proj.weight"] for x in "qkv"] == [4, 2, 32]


def test_a_subclass_keeps_its_own_decay_groups(tmp_path):
    class OnlyTheHead(Trainer):
        def get_decay_parameter_names(self, model):
            return ["lm_head.weight"]

    optimizer = trainer_for(arguments(tmp_path), cls=OnlyTheHead).create_optimizer()
    assert optimizer.param_groups[0]["param_names"] == ["lm_head.weight"]


@pytest.fixture(scope="module")
def torch_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adamw_torch")
    trainer = trainer_for(arguments(folder, optim="adamw_torch", save_strategy="steps"))
    assert type(train(trainer)) is torch.optim.AdamW
    return trainer, folder / "checkpoint-2"


@pytest.mark.parametrize("switch", [False, True], ids=["from the start", "from its checkpoint"])
def test_fp32_moments_follow_adamw_torch(tmp_path, torch_run, switch):
    theirs, checkpoint = torch_run
    ours = trainer_for(arguments(tmp_path, optim="adamw_16bit_moment", optim_args="moments=fp32"))
    assert type(train(ours, checkpoint if switch else None)) is mm.AdamW
    torch.testing.assert_close(weights(ours.model), weights(theirs.model), rtol=0, atol=1e-6)


def test_adamw_torchs_checkpoint_gives_adam_mini_its_moments(tmp_path, torch_run):
    _, checkpoint = torch_run
    trainer = trainer_for(arguments(tmp_path, optim_args="moments=fp32"))
    trainer.create_optimizer_and_scheduler(4)
    trainer._load_optimizer_and_scheduler(str(checkpoint))
    saved = torch.load(checkpoint / "optimizer.pt")["state"][0]
    state = trainer.optimizer.state[trainer.model.get_input_embeddings().weight]
    assert torch.equal(state["exp_avg"], saved["exp_avg"])
    torch.testing.assert_close(state["shared_sq"], saved["exp_avg_sq"].mean(1), rtol=1e-5, atol=0)
    optimizer = train(trainer_for(arguments(tmp_path)), checkpoint)
    assert {int(state["step"]) for state in optimizer.state.values()} == {4}


def lora():
    config = LoraConfig(r=3, target_modules="all-linear", task_type="CAUSAL_LM")
    return seeded(get_peft_model, tiny_qwen2(), config)


@pytest.mark.parametrize(
    ("build", "optim", "optim_args"),
    [
        (tiny_qwen2, "adamw_mini", None),
        (lambda: tiny_qwen2().bfloat16(), "adamw_factored", "moments=fp8,master_bits=24"),
        (lambda: tiny_qwen2().bfloat16(), "adamw_16bit_moment", None),
        (lora, "adamw_mini", None),
        (lora, "muon_factored", None),
    ],
)
def test_resuming_is_exact(tmp_path, build, optim, optim_args):
    settings = {"optim": optim, "optim_args": optim_args}
    whole = trainer_for(arguments(tmp_path, save_strategy="steps", **settings), build())
    train(whole)
    again = trainer_for(arguments(tmp_path, **settings), build())
    train(again, tmp_path / "checkpoint-2")
    assert_identical(again, whole)
    assert any(not torch.equal(w, weights(whole.model)[n]) for n, w in weights(build()).items())


def test_saved_arguments_load_without_minimoment(tmp_path):
    args = arguments(tmp_path)
    saved = pickle.dumps(args.optim)
    assert type(pickle.loads(saved)) is str
    assert not any("minimoment" in str(value) for _, value, _ in pickletools.genops(saved))
    assert json.loads(args.to_json_string())["optim"] == "adamw_mini"


@pytest.mark.parametrize("cls", [TrainingArguments, Seq2SeqTrainingArguments])
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optim": "adamw_minni"}, "Did you mean adamw_mini"),
        ({"optim_args": "moment=fp8"}, "Did you mean moments"),
        ({"optim_args": "moments=fp88"}, "Did you mean fp8"),
        ({"optim_args": "master_bits=8"}, "Choose from: .*24"),
    ],
)
def test_a_misspelling_fails_with_the_arguments(tmp_path, cls, settings, message):
    with pytest.raises(InputError, match=message):
        cls(output_dir=str(tmp_path), use_cpu=True, **{"optim": "adamw_mini", **settings})


def test_the_command_line_takes_the_names_and_hints_at_them(tmp_path, capsys):
    parser, words = HfArgumentParser(TrainingArguments), ["--output_dir", str(tmp_path), "--optim"]
    assert parser.parse_args_into_dataclasses([*words, "adamw_mini"])[0].optim == "adamw_mini"
    with pytest.raises(SystemExit):
        parser.parse_args_into_dataclasses([*words, "adamw_factord"])
    assert "Did you mean adamw_factored?" in capsys.readouterr().err


def test_other_optimizers_keep_their_own_optim_args(tmp_path):
    trainer = trainer_for(arguments(tmp_path, optim="sgd", optim_args="momentum=0.9"))
    assert type(trainer.create_optimizer()) is torch.optim.SGD


class WithItsOwnOptimizer(Trainer):
    def create_optimizer(self, model=None):
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        return self.optimizer


@pytest.mark.parametrize("route", ["subclass", "optimizers", "class", "use_optimizer"])
def test_another_optimizer_never_steps_in_our_place(tmp_path, route):
    model = tiny_qwen2()
    before = weights(model)
    more = {
        "optimizers": {"optimizers": (mm.AdamFactored(model), None)},
        "class": {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 0.1})},
    }.get(route, {"cls": WithItsOwnOptimizer})
    optim = "adamw_torch" if route == "use_optimizer" else "adamw_mini"
    trainer = trainer_for(arguments(tmp_path, optim=optim), model, **more)
    if route == "use_optimizer":
        use_optimizer(trainer, "adamw_mini")
    with pytest.raises(InputError, match=r"adamw_mini was asked for.*(SGD|AdamFactored)"):
        trainer.train()
    torch.testing.assert_close(weights(model), before, rtol=0, atol=0)


def test_use_optimizer_equals_the_flag_also_with_model_init(tmp_path):
    flag = trainer_for(arguments(tmp_path, optim_args="moments=fp8"))
    train(flag)
    args = arguments(tmp_path, optim="adamw_torch")
    public = Trainer(model_init=lambda: tiny_qwen2(), args=args, train_dataset=dataset())
    use_optimizer(public, "adamw_mini", "moments=fp8")
    assert type(train(public)) is mm.AdamMini
    assert_identical(public, flag)
    with pytest.raises(InputError, match="already has an optimizer"):
        use_optimizer(public, "adamw_mini")


def test_plain_accelerate_keeps_the_state_as_small_as_promised():
    model, accelerator = tiny_qwen2().bfloat16(), Accelerator(cpu=True)
    optimizer = mm.AdamMini(model, moments="fp8", master_bits=24)
    model, prepared = accelerator.prepare(model, optimizer)
    tokens = dataset()[0]["input_ids"][None]
    accelerator.backward(model(tokens, labels=tokens).loss)
    prepared.step()
    # Preparing an optimizer reloads its state, which must not widen it.
    accelerator.prepare(optimizer)
    assert 2 <= tensor_bytes(optimizer) / model.num_parameters() < 2.1
