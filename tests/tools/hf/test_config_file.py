"""What a model's config may hold."""

import json

import pytest

from minimoment.core.errors import InputError
from minimoment.tools.hf.config_file import read_config

LLAMA = {"model_type": "llama"}


def nested(depth):
    return b'{"a":' * depth + b"1" + b"}" * depth


@pytest.fixture
def read(tmp_path):
    def read(content):
        file = tmp_path / "config.json"
        file.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return read_config(file)

    return read


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({**LLAMA, "dtype": "bool"}, "dtype = 'bool'"),
        ({"torch_dtype": ["float32"]}, "only floating-point"),
        ({"text_config": {"torch_dtype": "torch.uint8"}}, "torch.uint8"),
        ({"n_layer": 0}, "n_layer = 0, and a model needs at least 1"),
        ({"decoder_layers": 1e6}, "the limit is 1,000"),
        ({"vision_config": {"depth": 1001}}, "depth = 1001"),
        ({"num_local_experts": 10**9}, "the limit is 100,000"),
        ({"num_labels": 10**9}, "the limit is 100,000"),
        (b'{"hidden_size": NaN}', "hidden_size = nan"),
        (b'{"vocab_size": ' + b"9" * 5000 + b"}", "not valid JSON"),
        (nested(65), "more than 64 levels"),
        (b"[" * 100_000, "more than 64 levels"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_could_not_train_is_refused(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_a_large_file_is_refused(tmp_path):
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(65 << 20)
    with pytest.raises(InputError, match="too large"):
        read_config(tmp_path / "weights")


def test_values_at_the_limits_and_other_uses_of_their_words_are_kept(read):
    values = {**LLAMA, "num_hidden_layers": 1000, "num_nextn_predict_layers": 0, "dtype": None}
    values |= {"label2id": {"building blocks": 20_000}, "quantization_config": {"dtype": "int4"}}
    assert read(values) == values
    assert read(nested(64))
