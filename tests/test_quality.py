"""The main formats of docs/quality.md train a small Llama as well as torch's AdamW does."""

import pytest
import torch

from minimoment.tools.bench.batches import Tokenizer, make_batches
from minimoment.tools.bench.data import builtin_documents
from minimoment.tools.bench.optimizer_choice import BASELINE, choose_optimizers
from minimoment.tools.bench.training import TrainingConfig, train
from tests.models import tiny_llama

CONFIG = TrainingConfig(1e-2, evaluations=1, upcast=True)


@pytest.fixture(scope="module")
def batches():
    as_bytes = Tokenizer(lambda text: list(text.encode()))
    return make_batches(builtin_documents(), as_bytes, steps=20, batch_size=4, sequence_length=16)


def loss_reduction(model, choice, batches):
    result = train(model, choice, batches, CONFIG, measure_peak=False)
    return result.initial_loss - result.final_loss


@pytest.fixture(scope="module")
def torch_reduction(batches):
    reduction = loss_reduction(tiny_llama(), BASELINE, batches)
    assert reduction > 1
    return reduction


@pytest.mark.parametrize(
    ("optim", "options", "dtype"),
    [
        ("adamw_factored", "", torch.float32),
        ("adamw_factored", "factor_embeddings=false", torch.float32),
        ("adamw_factored", "moments=fp8,master_bits=16", torch.bfloat16),
        ("adamw_factored", "momentum=false,master_bits=20", torch.bfloat16),
        ("adamw_mini", "", torch.float32),
        ("muon_factored", "moments=fp8,master_bits=16", torch.bfloat16),
    ],
)
def test_the_held_out_loss_falls_as_with_torch(optim, options, dtype, batches, torch_reduction):
    (_, choice), _ = choose_optimizers([optim], f"{options},backend=portable".lstrip(","))
    model = tiny_llama()
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    assert loss_reduction(model, choice, batches) > 0.95 * torch_reduction
