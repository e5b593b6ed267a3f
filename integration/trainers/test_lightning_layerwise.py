"""Lightning's `Layerwise` callback, against the same run without it.

As a script, this file trains under DDP and FSDP2, and saves each rank's weights.
"""

import math
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import torch
from torch import nn

import minimoment as mm
from minimoment.core.errors import InputError
from minimoment.trainers.lightning import Layerwise
from tests.logs import said
from tests.ranks import ROOT

TOKENS = torch.randint(50, (5, 2, 20), generator=torch.Generator().manual_seed(0))
BATCHES = [tokens[:, : 4 + 3 * index] for index, tokens in enumerate(TOKENS)]


class Counter(lightning.LightningModule):
    """It has no `forward`, and calls its blocks itself."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(50, 32), nn.Linear(32, 50)
        layers = (nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True) for _ in range(3))
        self.blocks = nn.ModuleList(layers)
        self.norms = []

    def loss(self, tokens):
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        return nn.functional.cross_entropy(self.head(hidden).transpose(1, 2), (tokens + 1) % 50)

    def training_step(self, tokens):
        return self.loss((tokens + self.global_rank) % 50)

    def validation_step(self, tokens):
        self.log("validation", self.loss(tokens), batch_size=2)

    def configure_optimizers(self):
        return mm.AdamFactored(self, lr=3e-3, eps=1e-5, moments="fp32")

    def on_before_optimizer_step(self, optimizer):
        if not optimizer._layerwise:
            self.norms.append(nn.utils.get_total_norm([p.grad for p in self.parameters()]).item())


class LoggedNorms(lightning.pytorch.loggers.logger.DummyLogger):
    def __init__(self):
        super().__init__()
        self.norms = []

    def log_metrics(self, metrics, step=None):
        self.norms += [metrics["grad_norm"]] if "grad_norm" in metrics else []


def fit(clip="exact", module=Counter, checkpoint=None, offload=False, **settings):
    """Windows of three batches and of two. `clip=None` leaves the callback out."""
    defaults = {"max_epochs": 2, "gradient_clip_val": 0.25, "accumulate_grad_batches": 3}
    defaults["accelerator"] = "cpu"
    trainer = lightning.Trainer(
        logger=LoggedNorms(),
        log_every_n_steps=1,
        val_check_interval=2,  # in the middle of a window
        enable_checkpointing=False,
        enable_progress_bar=False,
        use_distributed_sampler=False,
        callbacks=[Layerwise(clip, offload=offload)] if clip else [],
        **{**defaults, **settings},
    )
    batches = torch.utils.data.DataLoader(BATCHES, batch_size=None)
    trainer.fit(module(), batches, batches, ckpt_path=checkpoint)
    return trainer


def weights(trainer):
    return trainer.lightning_module.state_dict()


def assert_same(ours, theirs, tolerance=5e-6):
    print("largest difference:", max(float((ours[k] - theirs[k]).abs().max()) for k in ours))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def test_it_equals_the_ordinary_run(caplog):
    ours, theirs = fit(), fit(None)
    assert_same(weights(ours), weights(theirs))
    assert ours.logger.norms == pytest.approx(theirs.model.norms, rel=1e-5)
    assert min(ours.logger.norms) > 0.25
    line, cost = said(caplog)
    assert "the clip at 0.25 is exact" in line
    assert "bf16-true" in cost
    assert (ours.gradient_clip_val, ours.optimizers[0].max_grad_norm) == (0.25, None)
    ours.model.loss(BATCHES[0]).backward()
    assert all(parameter.grad.any() for parameter in ours.model.parameters())


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize(
    ("clip", "precision"), [("exact", "bf16-mixed"), ("predicted", "bf16-true")]
)
def test_resuming_is_exact(tmp_path, clip, precision, offload):
    settings = {"precision": precision, "offload": offload}
    fit(clip, max_epochs=1, **settings).save_checkpoint(tmp_path / "half.ckpt")
    again = fit(clip, checkpoint=tmp_path / "half.ckpt", **settings)
    assert_same(weights(again), weights(fit(clip, **settings)), 0)


def test_offload_on_a_gpu_that_is_too_small():
    command = sys.executable, "-m", "integration.trainers.lightning_offload"
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert "offloads the blocks to the host, from where each visits sim" in done.stderr


def test_fit_leaves_the_cpus_run_and_offloads_on_a_small_gpu():
    fitted = "-m", "minimoment", "run", "--fit", "-m", "integration.trainers.lightning_fit"
    done = subprocess.run([sys.executable, *fitted], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert "--fit leaves this run as it is" in done.stderr
    assert "--fit turns on offload" in done.stderr


def test_a_checkpoint_moves_between_the_modes(tmp_path):
    for first, second in [(None, "exact"), ("exact", None)]:
        fit(first, max_epochs=1).save_checkpoint(tmp_path / "half.ckpt")
        assert_same(weights(fit(second, checkpoint=tmp_path / "half.ckpt")), weights(fit(None)))


def test_the_loss_scaler_skips_a_step_that_overflows():
    class Overflows(Counter):
        def training_step(self, tokens):
            return self.loss(tokens) * (math.inf if self.global_step == 1 else 1)

    def scaled(clip, module):
        scaler = torch.amp.GradScaler("cpu", 2.0**10)
        mixed = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        trainer = fit(clip, module, plugins=[mixed])
        assert scaler.get_scale() == 2**9
        assert {int(state["step"]) for state in trainer.optimizers[0].state.values()} == {3}
        return trainer

    expected = scaled(None, Overflows).model.norms
    for module in Overflows, lambda: Overflows().half():
        assert scaled("exact", module).logger.norms == pytest.approx(expected, 0.01, nan_ok=True)


def test_manual_optimization():
    class Manual(Counter):
        automatic_optimization = False

        def training_step(self, tokens, index):
            self.manual_backward(self.loss(tokens))
            if index % 2 == 0:
                self.optimizers().step()
                self.optimizers().zero_grad()

    settings = {"module": Manual, "gradient_clip_val": None, "accumulate_grad_batches": 1}
    assert_same(weights(fit(**settings)), weights(fit(None, **settings)))


def test_a_module_may_call_layerwise_itself():
    class ByHand(Counter):
        def configure_optimizers(self):
            mm.layerwise(self, optimizer := super().configure_optimizers())
            return optimizer

    assert_same(weights(fit(module=ByHand)), weights(fit(None)))
    unclipped = {"clip": None, "gradient_clip_val": None}
    assert_same(weights(fit(module=ByHand, **unclipped)), weights(fit(**unclipped)))
    with pytest.raises(InputError, match="Clip with the optimizer's max_grad_norm"):
        fit(None, ByHand)


def test_a_loop_under_fabric():
    def train(is_on):
        fabric, module = lightning.Fabric(accelerator="cpu"), Counter()
        module.forward = module.loss
        optimizer = module.configure_optimizers()
        optimizer.max_grad_norm = 0.25
        model, optimizer = fabric.setup(module, optimizer)
        if is_on:
            mm.layerwise(model, optimizer)
        for window in BATCHES[:3], BATCHES[3:]:
            for tokens in window:
                fabric.backward(model(tokens))
            optimizer.step()
            optimizer.zero_grad()
        return module.state_dict()

    torch.testing.assert_close(train(True), train(False))


def test_watch_records_the_ordinary_run(tmp_path):
    from minimoment.tools.watch.reader import read_runs

    class Watched(Counter):
        def on_train_start(self):
            mm.watch(self, self.trainer.optimizers[0], tmp_path / str(clip), every=2)

    records = []
    for clip in "exact", None:
        fit(clip, Watched)
        steps = [step for _, step in read_runs(str(tmp_path / str(clip)))[-1].timeline().values()]
        keys = "loss", "backward_norm", "optimizer_norm"
        records.append([step.metrics[key] for step in steps for key in keys])
        assert steps[-1].metrics["worst_gradient_error"] < 1e-3
    assert records[0] == pytest.approx(records[1], rel=1e-4)


def test_what_cannot_work_is_refused():
    class OwnClipping(Counter):
        def configure_gradient_clipping(self, optimizer, **_):
            nn.utils.clip_grad_norm_(self.parameters(), 1)

    class Stock(Counter):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    for words, settings in {
        'gradient_clip_algorithm="value"': {"gradient_clip_algorithm": "value"},
        "configure_gradient_clipping": {"module": OwnClipping},
        "AdamW. Return one of minimoment's": {"module": Stock},
        "offload must be True or False": {"offload": "yes"},
        "Did you mean exact": {"clip": "exakt"},
    }.items():
        with pytest.raises(InputError, match=words):
            fit(**settings)
    trainer = lightning.Trainer(accelerator="cpu", logger=False)
    trainer._accelerator_connector.strategy = lightning.pytorch.strategies.FSDPStrategy()
    with pytest.raises(InputError, match="layerwise does not work with FSDP1"):
        Layerwise().setup(trainer, Counter(), "fit")
    trainer = lightning.Trainer(accelerator="cpu", logger=False, strategy="ddp", devices=2)
    with pytest.raises(InputError, match="offload does not work with DDPStrategy"):
        Layerwise(offload=True).setup(trainer, Counter(), "fit")


class Sharded(Counter):
    """FSDP2 needs the root's `forward` to be called."""

    forward = Counter.loss

    def loss(self, tokens):
        return self(tokens)

    def configure_model(self):
        from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

        policy = CPUOffloadPolicy(pin_memory=False)
        for module in (*self.blocks, self):
            fully_shard(module, mesh=self.device_mesh["data_parallel"], offload_policy=policy)


def test_ddp_and_offloaded_fsdp2_equal_the_ordinary_run(tmp_path):
    from tests import ranks

    ranks.launch(2, Path(__file__), tmp_path)
    assert_same(torch.load(tmp_path / "exact-0"), torch.load(tmp_path / "None-0"))
    assert_same(torch.load(tmp_path / "exact-0"), torch.load(tmp_path / "exact-1"), 0)
    assert_same(torch.load(tmp_path / "offload"), torch.load(tmp_path / "None-0"))


if __name__ == "__main__":
    for clip in "exact", None:
        trainer = fit(clip, strategy="ddp", devices=2)
        torch.save(weights(trainer), Path(sys.argv[1], f"{clip}-{trainer.global_rank}"))
    strategy = lightning.pytorch.strategies.ModelParallelStrategy(2, 1)
    trainer = fit(module=Sharded, offload=True, strategy=strategy, devices=2)
    whole = {name: shard.full_tensor() for name, shard in weights(trainer).items()}
    if trainer.is_global_zero:
        torch.save(whole, Path(sys.argv[1], "offload"))
