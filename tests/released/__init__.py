"""Checkpoints that releases have saved. Never change or remove one.

`python -m tests.released.with_torch` and `with_paddle` add the file of a new format version. It
has, for each of several runs, the weights and state after a few steps, the next gradients, and the
weights that those lead to. `with_small_steps` saved torch's version 2 in the same way,
`with_a_rise` version 3, and `with_a_predicted_clip` version 4.

The other `with_` scripts save what engines and pickle write, under the number of the release that
is on `PYTHONPATH`. The files of 0.1.0 were saved by commit 71e9242.
"""

from pathlib import Path

FOLDER = Path(__file__).parent
