"""A second device for torch, called "sim", whose tensors are plain ones with real values.

It is strict where a GPU is lenient by luck. Copies happen as late as the rules allow, memory that
is new or freed holds NaNs, and so does the result of work that races with another stream's.

torch has room for one such device, and keeps it until the process ends. So the tests that need it
run in a process of their own: see `pytest --simulate`.
"""

from tests.simulation.device.backend import DEVICE, install
from tests.simulation.device.memory import counters

__all__ = ["DEVICE", "counters", "install"]
