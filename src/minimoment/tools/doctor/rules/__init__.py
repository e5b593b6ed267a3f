"""The rules. Each module here declares some, and its first line is their heading in the manual."""

import pkgutil
from importlib import import_module

from minimoment.tools.doctor.rule import DECLARED as RULES

for _found in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_found.name}")

__all__ = ["RULES"]
