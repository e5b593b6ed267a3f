"""Storage formats, one in each file. Defining a codec is all that it takes to offer it.

Narrow values arrive and leave as int32 words, and all rounding is done with integer operations.
So every back end stores the same bits, and none needs hardware for e4m3. `draw` is 16 uniform
random bits: adding it below the last place and truncating rounds without bias.
"""

import pkgutil
from importlib import import_module

for _found in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_found.name}")
