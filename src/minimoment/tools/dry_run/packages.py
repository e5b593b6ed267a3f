"""Stand-ins for the loggers, and for the GPU libraries that are not installed."""

import sys
from collections.abc import Iterator
from importlib import metadata
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

#: With NVML, from which they read the GPU's figures.
_LOGGERS = (
    *("wandb", "swanlab", "mlflow", "comet_ml", "neptune", "clearml", "trackio", "aim"),
    *("dvclive", "tensorboardX", "weave", "codecarbon", "pynvml"),
)
#: With the releases that they pass for.
_GPU_LIBRARIES = {"flash_attn": "2.8.3", "bitsandbytes": "0.50.2", "deepspeed": "0.20.3"}


class _InertType(type):
    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return cls

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not Inert:  # A script has derived a class from it.
            return super().__call__(*args, **kwargs)
        is_decorator = len(args) == 1 and not kwargs and type(args[0]) is type(lambda: 0)
        return args[0] if is_decorator else cls

    def __getitem__(cls, key: Any) -> Any:
        return cls

    def __setitem__(cls, key: Any, value: Any) -> None:
        pass

    def __iter__(cls) -> Iterator[Any]:
        return iter(())

    def __enter__(cls) -> Any:
        return cls

    def __exit__(cls, *_: object) -> None:
        pass

    def _zero(cls, *_: object) -> int:
        """A script may compute with a figure that it has read, such as the GPU's memory."""
        return 0

    __int__ = __index__ = __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = _zero

    def __str__(cls) -> str:
        return "dry-run"


class Inert(metaclass=_InertType):
    """Can be called, entered, indexed and derived from, and does nothing."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass


class _InertModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if self.__name__.startswith("flash_attn") and name.startswith("flash_attn_"):
            return _flash_attn_func
        return Inert


def _flash_attn_func(*args: Any, **kwargs: Any) -> Any:
    from minimoment.tools.plan.tracing.gpu_ops import flash_attn_func

    return flash_attn_func(*args, **kwargs)


def _add_quantized_layers(module: ModuleType) -> None:
    from torch import nn

    layers = {name: type(name, (nn.Linear,), {}) for name in ("Linear4bit", "Linear8bitLt")}
    weights = {name: type(name, (nn.Parameter,), {}) for name in ("Params4bit", "Int8Params")}
    for name in ("bitsandbytes.nn.modules", "bitsandbytes.nn"):
        sys.modules[name] = inner = _InertModule(name)
        vars(inner).update(layers | weights, __path__=[])
    vars(inner)["modules"] = sys.modules["bitsandbytes.nn.modules"]
    vars(module)["nn"] = inner


class _Distribution(metadata.Distribution):
    def __init__(self, name: str) -> None:
        self._files = {
            "METADATA": f"Name: {name}\nVersion: {_GPU_LIBRARIES[name]}\n",
            "top_level.txt": name,
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return path


class _Finder(metadata.DistributionFinder, Loader):
    def __init__(self, missing: list[str]) -> None:
        self._missing = missing

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        is_ours = name.partition(".")[0] in (*_LOGGERS, *self._missing)
        return ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _InertModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__version__"] = _GPU_LIBRARIES.get(module.__name__, "99")
        if module.__name__ == "bitsandbytes":
            _add_quantized_layers(module)

    def find_distributions(self, context: Any = None) -> list[metadata.Distribution]:
        asked = str(getattr(context, "name", None) or "").replace("-", "_")
        return [_Distribution(name) for name in self._missing if asked in ("", name)]


def install() -> None:
    missing = [name for name in _GPU_LIBRARIES if find_spec(name) is None]
    sys.meta_path.insert(0, _Finder(missing))
