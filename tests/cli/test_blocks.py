"""`minimoment blocks`."""

import json
import sys

import huggingface_hub
import pytest

from minimoment.cli import main
from tests.models import TINY, tiny_llama

CONFIG = {"model_type": "llama", **TINY}
PARAMETERS = 2 * 257 * 64 + 2 * (2 * 64 * 64 + 2 * 32 * 64 + 3 * 96 * 64 + 2 * 64) + 64
BLOCKS = 2 * 257 + 2 * (4 + 2 + 32 + 64 + 2 * 96 + 64 + 2) + 1
COUNTERS = 21 * 20
SMALL_STEPS = "step_in_backward=true,momentum=false,master_bits=20"


@pytest.fixture
def blocks(tmp_path, monkeypatch, capsys):
    """Run the command in a folder that holds a config, with the Hub switched off."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def run(*arguments, config=CONFIG):
        content = config if isinstance(config, bytes) else json.dumps(config).encode()
        (tmp_path / "config.json").write_bytes(content)
        monkeypatch.setattr(sys, "argv", ["minimoment", "blocks", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("arguments", "ours", "adamw"),
    [
        ([], 2 * PARAMETERS + 4 * BLOCKS, 8),
        (["--dtype", "bf16"], 4 * PARAMETERS + 4 * BLOCKS, 12),
        (
            ["--dtype", "float16", "--optim_args", "moments=fp8,master_bits=16,seed=3"],
            PARAMETERS + 4 * BLOCKS,
            12,
        ),
        (  # Half a byte for each element of a matrix, and a whole one for those of the norms.
            ["--dtype", "bf16", "--optim_args", SMALL_STEPS],
            (PARAMETERS + 5 * 64) // 2 + 4 * BLOCKS,
            12,
        ),
        (["--optim", "adamw_16bit_moment"], 4 * PARAMETERS, 8),
    ],
)
def test_totals(blocks, arguments, ours, adamw):
    status, out, _ = blocks(".", "--json", *arguments)
    report = json.loads(out)
    assert (status, report["parameters"], report["headless"]) == (0, PARAMETERS, [])
    assert report["state_bytes"] == ours + COUNTERS
    assert report["adamw_state_bytes"] == adamw * PARAMETERS
    assert [row["name"] for row in report["tensors"]] == list(tiny_llama().state_dict())


def test_muon_shows_which_tensors_it_orthogonalises(blocks):
    tensors = json.loads(blocks(".", "--optim", "muon_factored", "--json")[1])["tensors"]
    hidden = [row["name"] for row in tensors if row["matrices"]]
    assert hidden == [name for name in tiny_llama().state_dict() if "_proj" in name]
    lines = blocks(".", "--optim", "muon_factored")[1].splitlines()
    assert ["Muon" in line for line in lines if "q_proj" in line or "lm_head" in line] == [1, 0]


def test_eighty_layers_fold_into_one(blocks):
    status, out, err = blocks("config.json", config={**CONFIG, "num_hidden_layers": 80})
    (query,) = [line.split() for line in out.splitlines() if "q_proj" in line]
    assert " ".join(query[:8]) == "model.layers.*.self_attn.q_proj.weight 80 64 x 64 query head 4"
    assert (status, err) == (0, "")
    assert len(out.splitlines()) < 25


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_keeps_its_dtype_and_ties(blocks, encoding):
    config = {**CONFIG, "torch_dtype": "bfloat16", "tie_word_embeddings": True}
    report = json.loads(blocks(".", "--json", config=json.dumps(config).encode(encoding))[1])
    assert (report["dtype"], report["parameters"]) == ("bfloat16", PARAMETERS - 257 * 64)


def test_headless_tensors_are_named(blocks):
    config = {"model_type": "rwkv", "hidden_size": 8, "num_hidden_layers": 2, "vocab_size": 9}
    status, out, err = blocks(".", "--json", config=config)
    names = [f"rwkv.blocks.{n}.attention.key.weight" for n in range(2)]
    assert (status, json.loads(out)["headless"]) == (0, names)
    assert ", ".join(names) in err


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        (["./missing"], CONFIG, "./missing does not exist"),
        ([".."], CONFIG, "has no config.json"),
        (["nobody/nothing"], CONFIG, "the Hub cannot be reached"),
        (["."], b'{"model_type": "llama",\n}', "line 2"),
        (["."], b"\x80\x02\xff\xfe\x81", "Save the file as UTF-8"),
        (["."], [], "not hold a JSON object"),
        (["."], {"hidden_size": 8}, "has no model_type"),
        (["."], {"base_model_name_or_path": "a/b"}, "pass its base model, a/b"),
        (["."], {"model_type": "lama"}, "Did you mean llama?"),
        (["."], {**CONFIG, "hidden_size": "wide"}, "llama"),
        (["."], {**CONFIG, "intermediate_size": -1}, "could not build LlamaForCausalLM"),
        (["."], {**CONFIG, "torch_dtype": "float64"}, "float64"),
        ([".", "--dtype", "int8"], CONFIG, "Choose from: fp32"),
        ([".", "--optim", "adamw_minni"], CONFIG, "Did you mean adamw_mini?"),
    ],
)
def test_bad_input_gets_one_message(blocks, arguments, config, message):
    status, out, err = blocks(*arguments, config=config)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize(("model_type", "status"), [("llama", 0), ("home_made", 2)])
def test_code_beside_a_config_is_never_run(blocks, tmp_path, model_type, status):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    found, _, err = blocks(".", config={**CONFIG, "model_type": model_type, "auto_map": auto_map})
    assert (found, "never runs" in err) == (status, status == 2)
    assert not (tmp_path / "ran").exists()
