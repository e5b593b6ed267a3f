import copy
import json
import math
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers
from typer.testing import CliRunner

from minimoment.cli import app
from minimoment.core.errors import InputError
from minimoment.tools.bench.batches import Batch, Batches, Tokenizer, make_batches
from minimoment.tools.bench.compare import compare
from minimoment.tools.bench.data import builtin_documents
from minimoment.tools.bench.models import find_model
from minimoment.tools.bench.optimizer_choice import BASELINE, choose_optimizers
from minimoment.tools.bench.training import TrainingConfig, held_out_loss, train
from tests.heap import frozen_heap  # noqa: F401
from tests.models import tiny_llama

SHORT = {"steps": 4, "batch_size": 2, "sequence_length": 32, "device": "cpu"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Instructions, and a model as a config alone, with weights, and with a tokenizer too."""
    root = tmp_path_factory.mktemp("compare")
    records = [{"instruction": f"Say {n}", "output": f"It is {n} ."} for n in range(60)]
    (root / "[bold]say.json").write_text(json.dumps(records))
    model = tiny_llama()
    model.config.save_pretrained(root / "config")
    model.save_pretrained(root / "weights")
    model.save_pretrained(root / "whole")
    words = ["?", "<end>", "Say", "It", "is", ".", *map(str, range(60))]
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")
    wrapped.save_pretrained(root / "whole")
    transformers.BertConfig().save_pretrained(root / "bert")
    transformers.LlamaConfig(num_hidden_layers=64, vocab_size=10**9).save_pretrained(root / "huge")
    return {path.stem.removeprefix("[bold]"): str(path) for path in root.iterdir()}


@pytest.fixture(scope="module")
def batches():
    encode = Tokenizer(lambda text: list(text.encode()))
    return make_batches(builtin_documents(), encode, steps=6, batch_size=2, sequence_length=16)


@pytest.mark.slow
def test_the_default_job_prints_only_json_and_plots(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    flags = ["--steps", "6", "--batch_size", "2", "--device", "cpu", "--json"]
    command = [sys.executable, "-m", "minimoment", "compare", *flags, "--plot", "loss.png"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    comparison = json.loads(done.stdout)
    results, count = comparison["results"], comparison["settings"]["trained_parameters"]
    assert [(r["optimizer"], r["backend"], round(r["state_bytes"] / count)) for r in results] == [
        ("adamw_torch", "fused", 8),
        ("adamw_16bit_moment", "numba", 4),
        ("adamw_mini", "numba", 2),
        ("adamw_factored", "numba", 2),
    ]
    theirs = results[0]
    for result in results:
        assert result["final_loss"] < result["initial_loss"] == theirs["initial_loss"]
        assert [point["step"] for point in result["curve"]] == [0, 2, 4, 6]
        # Weights, gradients and state; and each later run's peak is lower by the state it saves.
        assert result["peak_bytes"] >= 8 * count + result["state_bytes"]
        saved = theirs["state_bytes"] - result["state_bytes"]
        assert theirs["peak_bytes"] - result["peak_bytes"] == pytest.approx(saved, rel=0.05)
    assert "[24/24] adamw_factored" in done.stderr
    assert "Memory block" not in done.stderr
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_same_arithmetic_gives_the_same_curve(batches):
    """Any difference in weights, batches, dropout, decay, schedule or clipping would show."""
    specs, _ = choose_optimizers(["adamw_16bit_moment"], "moments=fp32")
    settings = TrainingConfig(1e-2, weight_decay=1.0, max_grad_norm=0.01, eps=1e-4)
    theirs, ours = (
        train(tiny_llama(attention_dropout=0.3), each, batches, settings) for each in specs
    )
    assert ours.training_loss == pytest.approx(theirs.training_loss, abs=1e-4)
    assert dict(ours.curve) == pytest.approx(dict(theirs.curve), abs=1e-4)
    assert theirs.curve[-1][1] < theirs.curve[0][1] - 0.1


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")
def test_our_muon_follows_torchs(batches):
    (_, *specs), _ = choose_optimizers(["muon", "muon_factored"], "moments=fp32")
    theirs, ours = (train(tiny_llama(), each, batches, TrainingConfig(3e-3)) for each in specs)
    assert dict(ours.curve) == pytest.approx(dict(theirs.curve), abs=0.02)
    assert theirs.curve[-1][1] < theirs.curve[0][1] - 0.1


def test_upcast_computes_in_fp32_and_keeps_the_weights_in_bf16():
    narrow = find_model(None).build()
    narrow.lm_head.weight = narrow.model.embed_tokens.weight
    for weight in narrow.parameters():
        weight.data = weight.data.bfloat16()
    wide = copy.deepcopy(narrow).float()
    tokens = torch.randint(1024, (2, 9))
    batch = Batch(tokens[:, :-1], tokens[:, 1:])
    settings, batches = TrainingConfig(1e-3, upcast=True), Batches([batch], [batch])
    ours, theirs = (
        train(model, BASELINE, batches, settings, measure_peak=False) for model in (narrow, wide)
    )
    assert ours.training_loss == theirs.training_loss
    assert ours.curve[1][1] < ours.curve[0][1] == theirs.curve[0][1]
    assert {weight.dtype for weight in narrow.parameters()} == {torch.bfloat16}
    assert ours.peak_bytes is None


def test_accumulating_a_batch_gives_its_gradient(batches):
    whole, parts = (
        train(
            tiny_llama(),
            BASELINE,
            batches,
            TrainingConfig(1e-3, accumulation=n),
            measure_peak=False,
        )
        for n in (1, 2)
    )
    assert parts.training_loss == pytest.approx(whole.training_loss, rel=1e-5)


@pytest.mark.slow
def test_small_steps_learn_with_less_memory():
    options = {"optim": ["adamw_factored"], "optim_args": "step_in_backward=true,momentum=false"}
    theirs, ours = compare(**SHORT, **options, gradient_accumulation_steps=2)["results"]
    gains = [result["initial_loss"] - result["final_loss"] for result in (theirs, ours)]
    assert gains[1] > 0.5 * gains[0] > 0
    assert ours["peak_bytes"] < theirs["peak_bytes"] - theirs["state_bytes"]
    assert ours["step_seconds"] is None


def test_state_is_what_the_optimizer_describes(batches):
    (_, mini), _ = choose_optimizers(["adamw_mini"])
    described = mini.build(tiny_llama(), weight_decay=0, max_grad_norm=1)[0].describe()
    assert (
        train(tiny_llama(), mini, batches, TrainingConfig(1e-3)).state_bytes
        == described.state_bytes
    )


def test_the_loss_is_that_of_transformers(batches):
    model, batch = tiny_llama(), batches.held_out[0]
    tokens = torch.cat([batch.inputs, batch.targets[:, -1:]], dim=1)
    expected = model(input_ids=tokens, labels=tokens).loss.item()
    assert held_out_loss(model, [batch]) == pytest.approx(expected, abs=1e-5)


def test_the_rate_rises_and_then_falls_to_a_tenth():
    factors = [TrainingConfig(1.0).rate_factor(step, 20) for step in range(20)]
    assert factors[:2] == [0.5, 1.0]
    assert factors[1:] == sorted(factors[1:], reverse=True)
    assert (factors[10], factors[-1]) == pytest.approx((0.55, 0.1))


@pytest.mark.slow
def test_weights_are_fine_tuned_and_a_config_is_pre_trained(files):
    loaded = find_model(files["whole"]).build(seed=5)
    assert loaded.lm_head.weight.equal(tiny_llama().lm_head.weight)
    for folder, pretrained, rate in (("whole", True, 3e-5), ("config", False, 2e-3)):
        comparison = compare(model=files[folder], data=files["say"], optim=["adam_mini"], **SHORT)
        settings = comparison["settings"]
        assert (settings["pretrained"], settings["learning_rate"]) == (pretrained, rate)
        assert all(r["final_loss"] < r["initial_loss"] for r in comparison["results"])


@pytest.mark.slow
def test_a_table_for_lora_in_bf16_shows_paths_as_they_are(files):
    flags = "--lora_rank 2 --dtype bf16 --steps 2 --optim adamw_mini --optim_args moments=fp8"
    done = CliRunner().invoke(
        app, ["compare", "--model", files["whole"], "--data", files["say"], *flags.split()]
    )
    assert done.exit_code == 0, done.output
    adapters = 2 * 2 * (2 * (64 + 64) + 2 * (64 + 32) + 3 * (64 + 96))
    assert f"{files['say']}: {adapters:,} parameters (LoRA, rank 2)" in done.stdout
    assert "bfloat16 weights, moments=fp8" in done.stdout
    assert [line.split()[0] for line in done.stdout.splitlines() if " -> " in line] == [
        "adamw_torch",
        "adamw_mini",
    ]


@pytest.mark.slow
def test_a_run_that_diverges_still_prints_strict_json(files):
    flags = "--learning_rate 1e30 --steps 3 --optim adamw_torch --json"
    done = CliRunner().invoke(
        app, ["compare", "--model", files["config"], "--data", files["say"], *flags.split()]
    )
    (result,) = json.loads(done.stdout, parse_constant=pytest.fail)["results"]
    assert math.isfinite(result["initial_loss"])
    assert result["final_loss"] is None


def test_names_may_be_repeated_or_joined_and_all_clip_alike():
    names = ["adamw_factored, adamw_torch", "adamw_mini", "adamw_factored"]
    specs, norm = choose_optimizers(names, "max_grad_norm=0.5,moments=fp8")
    assert [each.name for each in specs] == [BASELINE.name, "adamw_factored", "adamw_mini"]
    assert (norm, specs[1].options) == (0.5, {"moments": "fp8"})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"optim": ["adamw_mni"]}, "Did you mean adamw_mini"),
        ({"optim_args": "moments=int4"}, "moments='int4'"),
        ({"optim": ["adamw_torch"], "optim_args": "moments=fp8"}, "Name one with --optim"),
        ({"optim_args": "offload=true"}, "Use layerwise=true"),
        ({"steps": 0}, "steps must be above 0"),
        ({"learning_rate": math.nan}, "learning_rate must be above 0"),
        ({"dtype": "fp16"}, "Choose from: fp32, bf16"),
        ({"device": "cuda:99"}, "cuda:99 is not available"),
        ({"model": "weights"}, "has weights but no tokenizer"),
        ({"model": "bert"}, "only causal language models"),
        ({"model": "huge"}, "needs at least .* GiB"),
        ({"model": "config", "sequence_length": 129}, "more than the model's 128 positions"),
    ],
)
def test_bad_input_is_refused_before_training(files, flags, message):
    flags = {**SHORT, **flags, "model": files.get(flags.get("model"))}
    with pytest.raises(InputError, match=message):
        compare(**flags, report=lambda *_: pytest.fail("training began"))


@pytest.mark.parametrize(
    ("name", "message"), [("loss.txt", "end the name in"), ("absent/loss.png", "does not exist")]
)
def test_a_plot_that_cannot_be_saved_is_refused_first(tmp_path, name, message):
    done = CliRunner().invoke(app, ["compare", "--plot", str(tmp_path / name)])
    assert isinstance(done.exception, InputError)
    assert message in str(done.exception)
