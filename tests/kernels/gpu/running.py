"""Where the Triton kernels run in the tests, and which of their cases do."""

import random
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

#: In CI these files run through the compiled PTX, in the place of Triton's interpreter.
THROUGH_PTX = {"sm_75": "test_rounding.py", "sm_90": "test_oracle.py"}


def device_of(config):
    return "cuda" if config.getoption("gpu") else "sim" if config.getoption("simulate") else "cpu"


def placed(config, backend):
    """The context of a test of this back end, which sets torch's default device."""
    if (device := device_of(config)) != "cpu":
        import torch

        if device == "cuda" and not torch.cuda.is_available():
            pytest.skip(f"no GPU: torch {torch.__version__} sees no CUDA or ROCm device")
        return torch.device(device)
    if backend == "triton":
        if find_spec("triton") is None:
            pytest.skip("Triton is not installed")
        _set_up_the_interpreter()
    return nullcontext()


def _needs(item):
    """The back end of a test of the contract suite, or the fixture that says where a test runs."""
    fixtures = getattr(item, "fixturenames", ())
    if "backend" in fixtures and hasattr(item, "callspec"):
        return item.callspec.params.get("backend")
    places = ("any_gpu", "second_device", "simulated_gpu", "triton_device")
    return next((place for place in places if place in fixtures), None)


def uses_triton(item):
    return _needs(item) in ("triton", "triton_device")


def left_out(config, items):
    """The tests that do not belong on this device, and the slow cases beyond a covering subset.

    That subset has every test of a file, and every value that the file gives to a parameter.
    """
    simulated, slow = config.getoption("simulate"), "triton"
    if config.getoption("gpu"):
        wanted, slow = {"portable", "triton", "triton_device", "any_gpu"}, None
    elif simulated == "device":
        wanted, slow = {"portable", "second_device", "any_gpu"}, "portable"
    elif simulated:
        wanted = {"triton", "triton_device", "simulated_gpu"}
    else:
        wanted = {*map(_needs, items)} - {"any_gpu", "second_device", "simulated_gpu"}
    surplus = {item for item in items if _needs(item) not in wanted}
    if not slow or config.getoption("all_cases") or config.getoption("keyword"):
        return surplus
    by_file = defaultdict(dict)
    for item in (item for item in items if _needs(item) == slow):
        values = {(key, repr(value)) for key, value in item.callspec.params.items()}
        by_file[item.path.name][item] = {item.originalname, *values}
    for name, cases in by_file.items():
        elsewhere = not simulated and name in THROUGH_PTX.values()
        surplus |= set(cases) - set(() if elsewhere else covering(cases, name))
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
