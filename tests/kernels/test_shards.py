"""Tensors cut at random, in one process: the pieces equal the whole, random bits included."""

import math
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from minimoment.core import roles
from minimoment.core.blocks import blocks_for
from minimoment.core.dtypes import dtype_name
from minimoment.core.shards import BoxShard, FlatShard, chunk
from minimoment.kernels.backends import build_kernel
from minimoment.kernels.coefficients import Hyperparameters
from minimoment.kernels.formats import Format
from minimoment.step import state as states
from minimoment.step.kernel_cache import CachedKernel
from minimoment.step.parameters import Fragment, Layout, ParameterInfo
from minimoment.step.skips import SkipCounter
from minimoment.step.update import update_parameters
from minimoment.torch.adapter import ADAPTER
from minimoment.torch.device_ops import TorchOps
from tests.zoo import SOME_FORMATS, raw

QKV = [("q", 3), ("k", 1), ("v", 1)]
ROLES = [
    roles.matrix("linear", (13, 37)),
    roles.matrix("linear", (13, 37), "columns"),
    roles.matrix("convolution", (5, 4, 3)),
    roles.matrix("experts", (3, 7, 19), stacked=True),
    roles.matrix("experts", (3, 7, 19), "columns", stacked=True),
    roles.attention(roles.matrix("query", (20, 21)), [("q", 5)], 4),
    roles.attention(roles.matrix("qkv", (30, 9)), QKV, 3, repeat=2),
    roles.attention(roles.matrix("qkv", (9, 30), "columns"), QKV, 6),
    roles.vector("bias", (41,)),
    roles.vector("norm", (41,)),
]


@st.composite
def cuts(draw, shape):
    """Shards that cover a tensor, each with the whole tensor's indices of its elements."""
    index = torch.arange(math.prod(shape), device="cpu")
    if draw(st.booleans()):
        edges = sorted([0, len(index), *draw(st.lists(st.integers(0, len(index)), max_size=3))])
        return [(FlatShard(a, b), index[a:b]) for a, b in pairwise(edges)]
    boxes = [([(range(size),) for size in shape], index.view(shape))]
    for _ in range(draw(st.integers(1, 2))):
        axis = draw(st.integers(0, len(shape) - 1))
        count, parts = draw(st.integers(2, 3)), draw(st.integers(1, 2))
        cut = []
        for ranges, _ in boxes:
            for rank in range(count):
                held = [chunk(chunk(ranges[axis], parts, p), count, rank) for p in range(parts)]
                own = [*ranges[:axis], sum(held, ()), *ranges[axis + 1 :]]
                picked = index.view(shape)
                for dimension, each in enumerate(own):
                    lines = torch.tensor([i for part in each for i in part], device="cpu").long()
                    picked = picked.index_select(dimension, lines)
                cut.append((own, picked))
        boxes = cut
    return [(BoxShard(shape, tuple(ranges)), picked.flatten()) for ranges, picked in boxes]


def run(info, shards, form, backend, max_grad_norm, silent, offset=3, ratio=math.inf):
    """Step each shard as a rank would. Rank `silent` has no gradient, which counts as zeros."""
    generator, ranks = torch.Generator().manual_seed(0), []
    device, dtype = torch.empty(0).device, getattr(torch, form.weight)
    # Small whole numbers, so that sums of squares are exact in any order.
    start, *gradients = torch.randint(
        -8, 9, (4, info.role.numel), generator=generator, device="cpu"
    )
    for gradient in gradients:
        gradient[silent] = 0
    ops = TorchOps(device)
    for shard, index in shards:
        weight = torch.cat([start[:offset], start[index]]).to(device, dtype) / 64
        layout = Layout((Fragment(info, shard, offset=offset),), flat="zero")
        spec = states.StateSpec(ADAPTER, weight, layout, form, seed=1)
        state = spec.new()
        entries = [replace(entry, gradient_index=len(ranks)) for entry in spec.entries(state)]
        ranks.append((weight, state, index, build_kernel(backend, entries, ops)))

    def all_reduce(buffers):
        total = sum(kernel.sums for *_, kernel in ranks)
        for *_, kernel in ranks:
            kernel.sums.copy_(total)

    # Every rank holds the total after the all-reduce, so only the first counts toward the norm.
    kernels = [
        CachedKernel(kernel, ops, (), () if rank else (info,))
        for rank, (*_, kernel) in enumerate(ranks)
    ]
    for gradient in gradients:
        update_parameters(
            kernels,
            gradients=[
                None
                if index is silent
                else torch.cat([start[:offset], gradient[index]]).to(device, dtype)
                for _, _, index, _ in ranks
            ],
            hyperparameters=[Hyperparameters(0.01, 0.9, 0.99, 1e-8, 0.1, ratio)],
            all_reduce=all_reduce,
            skips=SkipCounter([info]),
            max_grad_norm=max_grad_norm,
        )

    order = torch.cat([index for _, index in shards]).argsort()
    joined = {"weight": torch.cat([weight[offset:] for weight, *_ in ranks]).cpu()[order]}
    for key in set(states.PER_ELEMENT) & set(ranks[0][1]):
        joined[key] = torch.cat([state[key][offset:] for _, state, *_ in ranks]).cpu()[order]
    for weight, state, *_ in ranks:
        assert raw(state["records"]) == raw(ranks[0][1]["records"])
        assert torch.equal(weight[:offset].cpu(), start[:offset].to(dtype) / 64)
    return raw({**joined, "records": ranks[0][1]["records"]})


def test_the_pieces_equal_the_whole(backend, pytestconfig):
    few = backend == "triton" and not any(map(pytestconfig.getoption, ("gpu", "all_cases")))

    @settings(max_examples=10 if few else 120)
    @given(data=st.data())
    def check(data):
        check_a_random_cut(data, backend)

    check()


def check_a_random_cut(data, backend):
    role = data.draw(st.sampled_from(ROLES))
    algorithm = data.draw(st.sampled_from(["mini", "factored", "adamw"]))
    override = data.draw(st.sampled_from([None, None, "tensor"]))
    info = ParameterInfo("w", role, blocks_for(algorithm, role, override), ordinal=2)
    dtype, moments, bits = data.draw(st.sampled_from(SOME_FORMATS))
    form = replace(Format(dtype_name(dtype)), moments=moments, master_bits=bits)
    shards = data.draw(cuts(role.shape))
    silent = shards[0][1] if len(shards) > 1 and data.draw(st.booleans()) else []
    rest = form, backend, data.draw(st.sampled_from([None, 3.0])), silent, 3
    rest += (data.draw(st.sampled_from([math.inf, 0.9])),)
    whole = [(FlatShard(0, role.numel), torch.arange(role.numel, device="cpu"))]
    assert run(info, shards, *rest) == run(info, whole, *rest)


@pytest.mark.parametrize("edges", [(88, 392), (91, 389), "columns"], ids=str)
@pytest.mark.parametrize("axis", ["rows", "columns", "factored", "element"])
def test_pieces_of_rows_that_are_whole_vectors(axis, edges, backend):
    """Aligned pieces take a GPU's wide path, the others do not, and the whole does."""
    role = roles.matrix("linear", (12, 48), "columns" if axis == "columns" else "rows")
    algorithm = {"factored": "factored", "element": "adamw"}.get(axis, "mini")
    info = ParameterInfo("w", role, blocks_for(algorithm, role), ordinal=2)
    index = torch.arange(role.numel, device="cpu")
    if edges == "columns":
        shards = [
            (BoxShard(role.shape, ((range(12),), (part,))), index.view(12, 48)[:, part].flatten())
            for part in (range(16), range(16, 48))
        ]
    else:
        pairs = zip((0, *edges), (*edges, role.numel), strict=True)
        shards = [(FlatShard(a, b), index[a:b]) for a, b in pairs]
    rest = Format("bfloat16", "fp8", 24), backend, None, shards[0][1], 8
    whole = [(FlatShard(0, role.numel), index)]
    assert run(info, shards, *rest) == run(info, whole, *rest)
