"""The device and the interpreter together, as the GPU that minimoment's Triton back end needs."""

import os

import torch

from minimoment.torch.device_ops import TorchOps
from tests.simulation import device
from tests.simulation.device import operations, streams
from tests.simulation.ptx.memory import GlobalMemory


def install(name):
    """Simulate "device" alone, or a GPU such as "sm_90". Returns the latter's `Driver`."""
    device.install()
    if name == "device":
        return None
    os.environ["TRITON_INTERPRET"] = "0"
    import triton

    from tests.simulation.ptx.driver import Driver

    def submit(stream, kernel):
        operations.launch(stream, lambda allocations: kernel(GlobalMemory(allocations)))

    driver = Driver(int(name.removeprefix("sm_")), submit)
    triton.runtime.driver.set_active(driver)
    # These three are all that minimoment asks of `torch.cuda` outside a CUDA graph.
    TorchOps.kind = property(lambda self: self.device.type.replace("sim", "cuda"))
    TorchOps.current = lambda self: torch.sim.device(self.device)
    TorchOps.stream = lambda self: streams.current_stream().stream_id
    return driver
