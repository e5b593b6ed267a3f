import pytest

from minimoment.core.errors import InputError
from minimoment.tools.cards import CARDS, find_card


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        *((card.name, card.name) for card in CARDS),
        ("Tesla V100-SXM2-32GB", "V100-32GB"),
        ("NVIDIA H100 80GB HBM3", "H100-80GB"),
        ("NVIDIA A100 80GB PCIe", "A100-80GB"),
        ("NVIDIA GeForce RTX 2080 Ti", "RTX2080Ti-11GB"),
        ("a100_40g", "A100-40GB"),
        ("v100-16GiB", "V100-16GB"),
        ("4090", "RTX4090-24GB"),
        ("a10g", "A10G-24GB"),
        ("A10", "A10-24GB"),
    ],
)
def test_names_as_people_type_them(typed, name):
    assert find_card(typed).name == name


def test_what_a_card_lacks():
    assert not find_card("T4").bf16
    assert not find_card("V100-32GB").flash_attention
    assert find_card("A100-40GB").bf16


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("A100", "A100-40GB or A100-80GB"),
        ("V100-23GB", "Did you mean V100-32GB"),
        ("", "not known"),
    ],
)
def test_a_name_that_is_no_one_card(typed, message):
    with pytest.raises(InputError, match=message):
        find_card(typed)
