"""`python -m tests.simulation sm_90 run --optim adamw_factored train.py`

Runs minimoment's command line in a process whose Trainer takes the simulated GPU.
"""

import os
import sys

from minimoment.cli import main
from tests.simulation import device, gpu

gpu.install(sys.argv.pop(1))
os.environ["ACCELERATE_TORCH_DEVICE"] = device.DEVICE
main()
