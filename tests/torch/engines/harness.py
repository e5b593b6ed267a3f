"""Cases that run on every rank, and the checks that they share."""

import contextlib
import functools
import math
from importlib import metadata
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from packaging.version import Version

import minimoment as mm
from minimoment.torch.muon import newton_schulz
from tests.zoo import raw

#: name: (the numbers of ranks that run it, its function)
CASES = {}
folder = Path()
#: How the outcome of a skipped case begins.
SKIPPED = "skipped: "


def case(*worlds, **variants):
    """Register a function once for each named tuple of arguments, or once if there are none."""

    def register(function):
        for label, arguments in (variants or {"": ()}).items():
            name = f"{function.__name__}[{label}]" if label else function.__name__
            CASES[name] = worlds, functools.partial(function, *arguments)
        return function

    return register


def needs(package, release, feature):
    """Skip the case under a release of an engine that lacks something, whatever the optimizer."""
    if Version(metadata.version(package)) < Version(release):
        pytest.skip(f"{package} {metadata.version(package)} lacks {feature}")


def place():
    return dist.get_rank(), dist.get_world_size()


def assert_same_on_all_ranks(value, group=None):
    everyone = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, raw(value), group=group)
    assert all(each == everyone[0] for each in everyone)


def sparing(optimizer, steps):
    """Checks that so many steps did no more work than they must."""
    if isinstance(optimizer, mm.Muon):
        return each_matrix_once(optimizer, steps)
    return one_small_collective(optimizer)


@contextlib.contextmanager
def each_matrix_once(optimizer, steps):
    """At each step, one rank orthogonalises each matrix, and none much more than its share."""
    done, orthogonalise = [], newton_schulz.orthogonalise

    def counted(batch, axis, parts):
        done.append((len(batch) * max(len(parts), 1), batch.numel()))
        orthogonalise(batch, axis, parts)

    with mock.patch.object(newton_schulz, "orthogonalise", counted):
        yield
    everyone = [None] * place()[1]
    dist.all_gather_object(everyone, done)
    rows = [row for row in optimizer.describe() if row.matrices and row.state_bytes]
    assert sum(count for each in everyone for count, _ in each) == steps * sum(
        row.matrices for row in rows
    )
    loads = [sum(size for _, size in each) / steps for each in everyone]
    assert max(loads) <= sum(loads) / len(loads) + 3 * max(math.prod(row.shape) for row in rows)


@contextlib.contextmanager
def one_small_collective(optimizer):
    """Within each `step()`: one all-reduce for each group at most, and no other collective."""
    rows = optimizer.describe()
    limit = sum(2 + row.blocks for row in rows if row.rule != "element" or len(row.shape) == 1)
    limit += 2 * len(rows)
    stack, all_reduce, groups = contextlib.ExitStack(), dist.all_reduce, []

    def counted(tensor, group):
        assert tensor.numel() <= limit
        assert group not in groups
        groups.append(group)
        all_reduce(tensor, group=group)

    class NoDTensorCollective(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert "c10d" not in str(function) or function is torch.ops.c10d.allreduce_.default
            return function(*args, **(kwargs or {}))

    def before(*_):
        groups.clear()
        stack.enter_context(mock.patch.object(dist, "all_reduce", counted))
        stack.enter_context(NoDTensorCollective())

    with (
        stack,
        optimizer.register_step_pre_hook(before),
        optimizer.register_step_post_hook(lambda *_: stack.close()),
    ):
        yield
    assert optimizer.backends == ("numba",)
