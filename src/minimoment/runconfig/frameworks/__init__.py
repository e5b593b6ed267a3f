"""One file for each training framework. Each defines `FRAMEWORK`, and is found by being here."""

import re
from dataclasses import fields
from importlib import import_module
from pkgutil import iter_modules

from minimoment.runconfig.frameworks._base import CONVERTERS, Converter, TrainingFramework
from minimoment.runconfig.settings import RunSettings

_FILES = [file.name for file in iter_modules(__path__) if not file.name.startswith("_")]
_FOUND = [import_module(f"{__name__}.{name}").FRAMEWORK for name in _FILES]
FRAMEWORKS: dict[str, TrainingFramework] = {
    framework.name: framework for framework in sorted(_FOUND, key=lambda found: found.precedence)
}

#: Every name that a framework or minimoment takes, and whether it is a switch.
KNOWN: dict[str, bool] = {}
#: The keys that can state each setting, ours first. Any framework's are understood in any file.
SPELLINGS: dict[str, dict[str, Converter]] = {
    setting: {setting: convert} for setting, convert in CONVERTERS.items()
}
for _framework in FRAMEWORKS.values():
    for _name in re.sub("#.*", "", _framework.arguments).split():
        KNOWN[_name.rstrip("?")] = _name.endswith("?")
    for _key, _meant in _framework.keys.items():
        _setting, _convert = (_meant, CONVERTERS[_meant]) if isinstance(_meant, str) else _meant
        SPELLINGS.setdefault(_setting, {})[_key] = _convert
KNOWN |= {field.name: field.type is bool for field in fields(RunSettings)} | {"framework": False}
del KNOWN["engine"], KNOWN["requested_optim"]
