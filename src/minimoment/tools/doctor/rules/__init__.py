"""Imports every module here, each of which declares some rules. They can be read in any order.

The first line of a module's docstring is the heading of its rules in docs/doctor.md.
"""

import pkgutil
from importlib import import_module

from minimoment.tools.doctor.rule import DECLARED as RULES

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")

__all__ = ["RULES"]
