"""Lightning, where the optimizer is simply returned from `configure_optimizers`."""

import lightning
import pytest
import torch
from torch import nn

import minimoment as mm


class Counter(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)
        self.net = nn.Sequential(nn.Embedding(50, 32), layer, nn.Linear(32, 50))

    def training_step(self, tokens):
        return nn.functional.cross_entropy(self.net(tokens).transpose(1, 2), (tokens + 1) % 50)

    def configure_optimizers(self):
        return mm.AdamMini(self, lr=1e-2, moments="fp8")


BATCHES = torch.randint(50, (4, 4, 8), generator=torch.Generator().manual_seed(0))


def fit(epochs, precision, checkpoint=None):
    trainer = lightning.Trainer(
        accelerator="cpu",
        precision=precision,
        max_epochs=epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=0.25,
        logger=False,
        enable_checkpointing=False,
    )
    batches = torch.utils.data.DataLoader(BATCHES, batch_size=None)
    trainer.fit(Counter(), batches, ckpt_path=checkpoint)
    return trainer


def test_it_equals_a_plain_loop():
    model = Counter()
    optimizer, before = model.configure_optimizers(), model.training_step(BATCHES[0])
    for pair in [BATCHES[:2], BATCHES[2:]] * 2:
        for tokens in pair:
            (model.training_step(tokens) / 2).backward()
        nn.utils.clip_grad_norm_([p for g in optimizer.param_groups for p in g["params"]], 0.25)
        optimizer.step()
        optimizer.zero_grad()
    assert model.training_step(BATCHES[0]) < before
    torch.testing.assert_close(fit(2, "32-true").model.state_dict(), model.state_dict())


@pytest.mark.parametrize("precision", ["32-true", "bf16-true", "bf16-mixed"])
def test_clipped_training_resumes_exactly(tmp_path, precision):
    fit(1, precision).save_checkpoint(tmp_path / "half.ckpt")
    whole, again = fit(2, precision), fit(2, precision, tmp_path / "half.ckpt")
    (optimizer,) = again.optimizers
    assert type(optimizer) is mm.AdamMini
    assert {int(state["step"]) for state in optimizer.state.values()} == {4}
    torch.testing.assert_close(again.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
