"""Checkpoints that releases have saved. Never change or remove one.

`python -m tests.released.with_torch` and `with_paddle` add the file of a new format version. It
has, for each of several runs, the weights and state after a few steps, the next gradients, and the
weights that those lead to.
"""

from pathlib import Path

FOLDER = Path(__file__).parent
