"""`Layerwise(offload=True)` on a simulated GPU that cannot hold the module. It needs a process."""

import gc
import tempfile
from pathlib import Path

import lightning
import torch
from torch import nn

from integration.trainers.test_lightning_layerwise import (
    BATCHES,
    Counter,
    assert_same,
    fit,
    weights,
)
from tests.simulation import device


class Deep(Counter):
    def __init__(self):
        super().__init__()
        layers = (nn.TransformerEncoderLayer(32, 4, 2048, 0.0, batch_first=True) for _ in range(16))
        self.blocks = nn.ModuleList(layers)


class Simulated(lightning.pytorch.accelerators.CPUAccelerator):
    def setup_device(self, device):
        pass


def offloaded(**settings):
    gc.collect()
    strategy = lightning.pytorch.strategies.SingleDeviceStrategy(device.DEVICE, Simulated())
    return fit(module=Deep, offload=True, strategy=strategy, accelerator="auto", **settings)


if __name__ == "__main__":
    device.install()
    expected = weights(fit(None, Deep))

    device.counters.limit = 0.8 * sum(weight.nbytes for weight in expected.values())
    with tempfile.TemporaryDirectory() as folder:
        offloaded(max_epochs=1).save_checkpoint(half := Path(folder, "half.ckpt"))
        assert_same(weights(fit(None, Deep, half)), expected, 1e-4)
        trainer = offloaded(checkpoint=half)
    assert_same(weights(trainer), expected, 1e-4)
    trainer.validate(trainer.model, torch.utils.data.DataLoader(BATCHES, batch_size=None))
    assert not device.counters.races
