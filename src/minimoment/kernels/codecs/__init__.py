"""Codecs: each converts float32 values to and from the bits of one stored type.

Read `base.py` first, then `float32.py`, `bfloat16.py`, `e4m3.py` (fp8), `float16.py` and
`remainder.py`. This package imports all its modules, and a `Codec` registers itself when it is
defined, so a new format needs only a new file.

A type narrower than float32 is passed as an int32 word, and is rounded with integer operations. So
every back end stores the same bits, and none needs hardware support for e4m3. Rounding is
stochastic: adding 16 uniform `random_bits` below the last place and then truncating has no bias.
"""

import pkgutil
from importlib import import_module

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
