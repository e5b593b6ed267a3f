"""A tiny chat model and its data on disk, so that no framework needs the network."""

import json
import shutil

import pytest


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import AutoTokenizer

    from tests.models import tiny_qwen2

    folder = tmp_path_factory.mktemp("model")
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    vocabulary = {token: i for i, token in enumerate([*special, *sorted(ByteLevel.alphabet())])}
    tiny_qwen2(vocab_size=len(vocabulary), max_position_embeddings=512).save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    tokenizer = AutoTokenizer.from_pretrained(folder, additional_special_tokens=special[1:])
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def deep_model_folder(model_folder, tmp_path_factory):
    """The same with weights that outweigh a batch's activations, for `commands.small_gpu`."""
    from tests.models import tiny_qwen2

    folder = shutil.copytree(model_folder, tmp_path_factory.mktemp("deep") / "model")
    vocabulary = json.loads((folder / "vocab.json").read_text())
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 12}
    model = tiny_qwen2(vocab_size=len(vocabulary), max_position_embeddings=512, **sizes)
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def sums():
    return [
        {"instruction": f"{i} + {i}?", "input": "", "output": f"It is {2 * i}."} for i in range(32)
    ]


@pytest.fixture
def ragged_sums():
    """Five batches of two, of unequal lengths. So an epoch's last window of two is short."""
    return [
        {"instruction": f"{i} + {i}?", "input": "", "output": f"It is {2 * i}." + " Yes." * i}
        for i in range(10)
    ]
