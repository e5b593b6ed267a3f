"""A Lightning script with torch's AdamW, for `minimoment run --fit`. It needs a process."""

import lightning
import torch

from integration.trainers.lightning_offload import Deep, Simulated
from integration.trainers.test_lightning_layerwise import assert_same, fit, weights
from tests.simulation import device


class WithTorchsAdamW(Deep):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=3e-3, eps=1e-5)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_before_optimizer_step(self, optimizer):
        pass


device.install()
expected = weights(fit(None, WithTorchsAdamW))
device.counters.limit = 0.8 * sum(weight.nbytes for weight in expected.values())
strategy = lightning.pytorch.strategies.SingleDeviceStrategy(device.DEVICE, Simulated())
trainer = fit(None, WithTorchsAdamW, strategy=strategy, accelerator="auto")
assert_same(weights(trainer), expected, 1e-4)
