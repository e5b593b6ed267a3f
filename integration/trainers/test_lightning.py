"""Lightning, where the optimizer is simply returned from `configure_optimizers`."""

from unittest import mock

import lightning
import pytest
import torch
from torch import nn

import minimoment as mm
from minimoment.core.errors import InputError
from minimoment.trainers.lightning import StepInBackward
from tests.logs import said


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


def fit(epochs, precision, checkpoint=None, module=Counter, **settings):
    trainer = lightning.Trainer(
        accelerator="cpu",
        precision=precision,
        max_epochs=epochs,
        gradient_clip_val=0.25,
        logger=False,
        enable_checkpointing=False,
        **{"accumulate_grad_batches": 2, **settings},
    )
    batches = torch.utils.data.DataLoader(BATCHES, batch_size=None)
    trainer.fit(module(), batches, ckpt_path=checkpoint)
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


def test_our_step_takes_over_the_clip_and_a_hook_finds_the_gradients_clipped():
    class Precise(Counter):
        def configure_optimizers(self):
            return mm.AdamMini(self, lr=1e-2, eps=1e-3, moments="fp32")

    class Reading(Precise):
        def on_train_batch_end(self, *_):
            norms.append(nn.utils.get_total_norm([each.grad for each in self.parameters()]).item())

    mm.register()
    norms = []
    with mock.patch("minimoment.torch.deferred_clip.defer_clip", return_value=None):
        expected = fit(1, "32-true", module=Precise, accumulate_grad_batches=1)
    with mock.patch.object(nn.utils, "clip_grad_norm_", side_effect=AssertionError):
        found = fit(1, "32-true", module=Reading, accumulate_grad_batches=1)
    torch.testing.assert_close(found.model.state_dict(), expected.model.state_dict())
    assert norms == pytest.approx([0.25] * len(BATCHES), rel=1e-4)


@pytest.mark.parametrize("precision", ["32-true", "bf16-true", "bf16-mixed"])
def test_clipped_training_resumes_exactly(tmp_path, precision):
    fit(1, precision).save_checkpoint(tmp_path / "half.ckpt")
    whole, again = fit(2, precision), fit(2, precision, tmp_path / "half.ckpt")
    (optimizer,) = again.optimizers
    assert type(optimizer) is mm.AdamMini
    assert {int(state["step"]) for state in optimizer.state.values()} == {4}
    torch.testing.assert_close(again.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


class Small(Counter):
    def configure_optimizers(self):
        return mm.AdamFactored(self, lr=1e-2, momentum=False, master_bits=20)


def in_backward(epochs, precision, checkpoint=None, module=Small, **settings):
    return fit(epochs, precision, checkpoint, module, callbacks=[StepInBackward()], **settings)


def test_the_callback_equals_a_plain_loop_with_a_short_last_window(caplog):
    model = Small()
    optimizer = model.configure_optimizers()
    optimizer.max_grad_ratio = 2
    optimizer.step_in_backward(accumulate=3)
    for window in [BATCHES[:3], BATCHES[3:]] * 2:
        for tokens in window:
            (model.training_step(tokens) / 3).backward()
        optimizer.step()
    trainer = in_backward(2, "32-true", accumulate_grad_batches=3, gradient_clip_algorithm="value")
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert trainer.callback_metrics["grad_norm"] == optimizer.grad_norm
    line, cost = said(caplog)
    assert "lr/sqrt(3); gradient_clip_val=0.25 became max_grad_ratio=2" in line
    assert "bf16-true" in cost
    trainer.model.training_step(BATCHES[0]).backward()
    assert all(parameter.grad is not None for parameter in trainer.model.parameters())
    assert trainer.gradient_clip_val == 0.25


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stepping_in_backward_resumes_exactly(tmp_path, dtype):
    def run(epochs, checkpoint=None):
        if dtype == torch.bfloat16:
            return in_backward(epochs, "bf16-true", checkpoint)
        scaler = torch.amp.GradScaler("cpu", 2.0**24, backoff_factor=2.0**-14)
        mixed = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        trainer = in_backward(epochs, None, checkpoint, lambda: Small().half(), plugins=[mixed])
        assert scaler.get_scale() == 2**10
        return trainer

    run(1).save_checkpoint(tmp_path / "half.ckpt")
    whole, again = run(2).model, run(2, tmp_path / "half.ckpt").model
    torch.testing.assert_close(again.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert {parameter.dtype for parameter in whole.parameters()} == {dtype}
    assert whole.training_step(BATCHES[0]) < Small().training_step(BATCHES[0])


def test_clipping_is_never_idle_in_silence():
    class ByHand(Small):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            optimizer.step_in_backward(accumulate=2)
            return optimizer

    class OwnClipping(Small):
        def configure_gradient_clipping(self, optimizer, **_):
            nn.utils.clip_grad_norm_(self.parameters(), 1)

    with pytest.warns(UserWarning, match="gradient_clip_val does nothing"):
        fit(1, "32-true", module=ByHand)
    with pytest.raises(InputError, match="configure_gradient_clipping"):
        in_backward(1, "32-true", module=OwnClipping)


def test_ddp_is_refused():
    trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", logger=False)
    with pytest.raises(InputError, match=r"DDPStrategy.*FSDP2"):
        StepInBackward().setup(trainer, Small(), "fit")
