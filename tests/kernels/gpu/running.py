"""Where the Triton kernels run in the tests, and which of their cases do."""

import random
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from types import SimpleNamespace

import pytest


def placed(config, backend):
    """The context of a test of this back end: with `--gpu`, CUDA as the default device."""
    if config.getoption("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip(f"no GPU: torch {torch.__version__} sees no CUDA or ROCm device")
        return torch.device("cuda")
    if backend == "triton":
        if find_spec("triton") is None:
            pytest.skip("Triton is not installed")
        _set_up_the_interpreter()
    return nullcontext()


def uses_triton(item):
    backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    return backend == "triton" or "triton_device" in getattr(item, "fixturenames", ())


def left_out(config, items):
    """With `--gpu`, the tests that would not use it. Else the cases beyond a covering subset.

    That subset has every test of a file, and every value that the file gives to a parameter.
    """
    backends = {
        item: item.callspec.params.get("backend")
        for item in items
        if "backend" in getattr(item, "fixturenames", ()) and hasattr(item, "callspec")
    }
    if config.getoption("gpu"):
        used = (item for item in items if "triton_device" in getattr(item, "fixturenames", ()))
        return set(items) - {*used, *(item for item in backends if backends[item] != "numba")}
    if config.getoption("all_triton") or config.getoption("keyword"):
        return set()
    by_file = defaultdict(dict)
    for item in (item for item, backend in backends.items() if backend == "triton"):
        values = {(key, repr(value)) for key, value in item.callspec.params.items()}
        by_file[item.path.name][item] = {item.originalname, *values}
    surplus = set()
    for name, cases in by_file.items():
        surplus |= set(cases) - set(covering(cases, name))
    return surplus


def covering(values, seed):
    """A few keys whose sets hold every value between them."""
    keys, missing = list(values), set().union(*values.values())
    random.Random(seed).shuffle(keys)
    keys.sort(key=lambda key: "Muon" in str(key))  # Of equals, its cases take twice as long.
    while missing:
        best = max(keys, key=lambda key: len(values[key] & missing))
        missing -= values[best]
        yield best


@cache
def _set_up_the_interpreter():
    """Make it faster, and have it check the alignment that a GPU would take on trust."""
    import triton.language as tl
    from triton.runtime import interpreter

    def multiple_of(value, divisor):
        assert not (value.handle.data % int(divisor)).any(), "a false promise of alignment"
        return value

    patch, patched = interpreter._patch_lang, set()

    def patch_once(function):
        # It would patch `triton.language` anew for each call of a device function.
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
            tl.multiple_of = multiple_of
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once
    # It also repeats integer arithmetic in 64 bits, for an assertion that it never makes.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
