"""Patch each training framework when it is imported, and import none ourselves."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

#: A framework's module, and the function of this package that is called with it, once, as soon as
#: its body has run. The module's parents may be only partly imported at that time.
PATCHES: dict[str, str] = {
    "transformers.training_args": "transformers:patch_arguments",
    "transformers.hf_argparser": "transformers:patch_parser",
    "transformers.trainer_callback": "transformers:patch_callbacks",
    "transformers.trainer": "transformers:patch_trainer",
    "accelerate.accelerator": "accelerate:patch_accelerator",
    "llamafactory": "children:register_in_children",
    "llamafactory.hparams.parser": "llamafactory:patch_parser",
    "llamafactory.train.trainer_utils": "llamafactory:patch_optimizers",
    "swift.cli": "children:register_in_children",
    "swift.optimizers.mapping": "swift:add_optimizers",
    "swift.trainers.arguments": "swift:patch_arguments",
    "paddlenlp.trainer.training_args": "paddle:patch_arguments",
    "paddlenlp.trainer.trainer": "paddle:patch_trainer",
    "paddleformers.trainer.training_args": "paddle:patch_arguments",
    "paddleformers.trainer.trainer": "paddle:patch_trainer",
}

_MARK = "_minimoment_patched"


def register() -> None:
    """Make the `--optim` names known to the installed Trainers.

    Call it before the training arguments are parsed. A framework that is already imported is
    patched now, and any other when it is imported. Calling it again changes nothing.
    """
    if not any(isinstance(finder, _Watcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Watcher())
    for name in PATCHES:
        module = sys.modules.get(name)
        if module is not None:
            _patch(name, module)


def _patch(name: str, module: ModuleType) -> None:
    if not vars(module).get(_MARK):
        home, function = PATCHES[name].split(":")
        getattr(import_module(f"{__package__}.{home}"), function)(module)
        setattr(module, _MARK, True)


class _Watcher(MetaPathFinder):
    """Finds a watched module as Python would have, and has it patched after it has run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in PATCHES:
            return None
        # Only those behind us: a hook in front has been asked, and may be the one asking us.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _PatchingLoader(name, spec.loader)
                return spec
        return None


class _PatchingLoader(Loader):
    def __init__(self, name: str, loader: Loader) -> None:
        self._name, self._loader = name, loader

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._loader, attribute)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        vars(module).pop(_MARK, None)  # a reload makes new classes
        self._loader.exec_module(module)
        _patch(self._name, sys.modules.get(self._name, module))
