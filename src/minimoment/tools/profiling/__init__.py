"""Measure the memory that tensors take, for the benchmarks and for checking a plan against a run.

Read `memory.py` first. On a CPU, its `PeakMeter` gets the allocations from `allocations.py`.
"""

from minimoment.core.extras import require

require("torch", extra="torch")
