"""Let an exception in autograd's thread for the device reach the caller of `backward()`.

While C++ unwinds from a Python hook, the exception is still set, and a destructor asks the device's
guard for its type. That is a Python call here, so it would fail and abort the process:
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/csrc/acc/Module.cpp
"""

import ctypes

import torch

_taken = []


class Guard(torch._C._acc.DeviceGuard):
    def type_(self, raise_if_set=ctypes.pythonapi.PyErr_CheckSignals):
        try:
            raise_if_set()  # ctypes raises what is set after any call of Python's C API.
        except BaseException as error:
            _taken.append(error)
        return torch._C._autograd.DeviceType.PrivateUse1


def raise_in_the_caller():
    """torch then fails with an exception that says nothing. Put the taken one in its place."""

    def run(*arguments, original=torch.autograd._engine_run_backward, **options):
        try:
            return original(*arguments, **options)
        except Exception:
            if not _taken:
                raise
        raise _taken.pop()

    torch.autograd._engine_run_backward = run
