"""What is particular to the Triton back end: tiles, alignment, launches, and the first use."""

import sys
import warnings
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import minimoment as mm
from minimoment.core import roles
from minimoment.core.blocks import blocks_for
from minimoment.core.shards import FlatShard
from minimoment.kernels import backends
from minimoment.kernels.coefficients import Hyperparameters
from minimoment.kernels.formats import Format
from minimoment.kernels.gpu import records
from minimoment.kernels.table import KernelArgs
from minimoment.step import state as states
from minimoment.step.kernel_cache import CachedKernel
from minimoment.step.parameters import Fragment, Layout, ParameterInfo
from minimoment.step.skips import SkipCounter
from minimoment.step.update import update_parameters
from minimoment.torch.adapter import ADAPTER
from minimoment.torch.device_ops import TorchOps
from tests.kernels.gpu.memory_accesses import Watcher
from tests.zoo import ADAMS, raw, set_gradients, snapshot, train

pytest.importorskip("triton")
from minimoment.kernels.gpu import check, compiler, tables, tiling

QKV = [("q", 2), ("k", 1), ("v", 1)]
#: Several tiles down or across, subtiles of every width, and blocks of mixed widths.
ROLES = [
    roles.matrix("linear", (9, 2056)),
    roles.matrix("linear", (2100, 8)),
    roles.matrix("linear", (1, 33000)),
    roles.matrix("linear", (70, 264), "columns"),
    roles.matrix("experts", (2, 9, 24), stacked=True),
    roles.attention(roles.matrix("qkv", (48, 40)), QKV, 6, repeat=2),
    roles.attention(roles.matrix("qkv", (10, 1200), "columns"), QKV, 300),
    roles.matrix("linear", (11, 131)),
    roles.vector("bias", (264,)),
    roles.vector("norm", (33000,)),
]


class Table:
    """Tensors of these roles on one back end, stepped without an optimizer."""

    def __init__(self, backend, algorithm, form, held, ops=None, offset=0):
        self.ops = ops or TorchOps(torch.empty(0).device)
        self.weights, self.states, self.entries = [], [], []
        generator = torch.Generator().manual_seed(0)
        for source, own in enumerate(held):
            role, shard = (own, FlatShard(0, own.numel)) if isinstance(own, roles.Role) else own
            weight = torch.randn(shard.numel, generator=generator, device="cpu") / 16
            weight = weight.to(self.ops.device, getattr(torch, form.weight))
            info = ParameterInfo("w", role, blocks_for(algorithm, role), ordinal=source)
            layout = Layout((Fragment(info, shard, offset=0),), flat="zero")
            spec = states.StateSpec(ADAPTER, weight, layout, form, seed=1)
            state = spec.new()
            (entry,) = spec.entries(state)
            self.entries.append(replace(entry, gradient_index=source, offset=offset))
            self.weights.append(weight)
            self.states.append(state)
        self.kernel = backends.build_kernel(backend, self.entries, self.ops)

    def step(self, seed, max_grad_norm=None, place=lambda gradient: gradient):
        set_gradients(self.weights, seed)
        gradients = [place(weight.grad) for weight in self.weights]
        return update_parameters(
            [CachedKernel(self.kernel, self.ops, (), (None,) * len(gradients))],
            gradients=gradients,
            hyperparameters=[Hyperparameters(0.01, 0.9, 0.99, 1e-8, 0.1)],
            all_reduce=lambda buffers: None,
            skips=SkipCounter([]),
            max_grad_norm=max_grad_norm,
            ends_step=False,
        )

    def assert_agrees_with(self, other):
        """Sums in another order may flip the last place of a rare element in a narrow format."""
        for ours, theirs in zip(self.entries, other.entries, strict=True):
            for name in ("weight", "m", "v", "shared_v", "step", "history"):
                found, expected = getattr(ours, name), getattr(theirs, name)
                if expected is not None:
                    found, expected = found.cpu().double(), expected.double()
                    wrong = ~torch.isclose(found, expected, rtol=2e-5, atol=1e-7)
                    assert wrong.double().mean() <= (name != "shared_v") * 4e-3, (name, ours.blocks)


def on_the_cpu(*arguments, **options):
    return Table("numba", *arguments, TorchOps(torch.device("cpu")), **options)


@pytest.fixture
def watcher(triton_device, monkeypatch):
    return Watcher(monkeypatch) if triton_device == "cpu" else None


@pytest.mark.parametrize(
    ("algorithm", "form"),
    [
        ("adamw", Format("float16", "fp8", 32)),
        ("mini", Format("bfloat16", "fp8", 24)),
        ("factored", Format("float32", "fp8")),
    ],
)
def test_tiles_agree_with_the_cpu_kernels_within_bounds_and_without_races(algorithm, form, watcher):
    ours, theirs = Table("triton", algorithm, form, ROLES), on_the_cpu(algorithm, form, ROLES)
    assert {each.access for each in ours.kernel.tables.passes} == {records.WIDE, records.PLAIN}
    assert float(ours.step(0, 1.0)) == pytest.approx(float(theirs.step(0, 1.0)), rel=1e-6)
    for table in (ours, theirs):
        table.step(1)
    ours.assert_agrees_with(theirs)


def misaligned(gradient):
    return torch.cat([gradient[:1], gradient])[1:]


def with_gaps(gradient):
    return torch.stack([gradient, gradient], 1)[:, 0]


@pytest.mark.parametrize("algorithm", ["mini", "factored"])
def test_no_bit_depends_on_alignment_or_on_fusing(algorithm, watcher):
    """Each way runs other kernels. A limit that is never reached only prevents fusing."""
    held, found = [roles.matrix("linear", (3, 2048)), roles.matrix("linear", (40, 72))], []
    for how in ({}, {"place": misaligned}, {"place": with_gaps}, {"max_grad_norm": 1e9}):
        table = Table("triton", algorithm, Format("bfloat16", "fp8", 24), held)
        for seed in range(2):
            table.step(seed, **how)
        found.append(raw([table.weights, table.states]))
    assert all(each == found[0] for each in found)


@pytest.mark.parametrize("algorithm", ["adamw", "mini", "factored"])
def test_a_piece_at_an_odd_offset_is_wide_but_for_its_edges(algorithm, watcher):
    """ZeRO on six ranks cuts a matrix anywhere."""
    role, form = roles.matrix("linear", (70, 264)), Format("bfloat16", "fp8", 24)
    held = [(role, FlatShard(261, role.numel - 261))]
    ours, theirs = Table("triton", algorithm, form, held), on_the_cpu(algorithm, form, held)
    regions = [
        region.slab.rows * region.slab.columns
        for slab in ours.entries[0].slabs
        for region in tiling.regions(ours.entries[0].blocks, slab, 0)
    ]
    sizes = zip(regions, ours.kernel.tables.passes, strict=True)
    assert sum(size for size, each in sizes if each.access != records.WIDE) <= 8 * 70
    for seed in range(2):
        ours.step(seed), theirs.step(seed)
    ours.assert_agrees_with(theirs)


def test_whole_rows_take_one_pass_over_the_gradient(watcher):
    if watcher is None:
        pytest.skip("only the interpreter shows its accesses")
    table = Table("triton", "mini", Format("bfloat16"), [roles.matrix("linear", (5, 4096))])
    watcher.launches.clear()
    table.step(0)
    gradient = table.weights[0].grad.data_ptr() + 2 * np.arange(5 * 4096)
    readers = [each.kernel for each, loads, _ in watcher.launches if np.isin(gradient, loads).any()]
    assert readers == ["fuse"]


@pytest.mark.parametrize("unsharded", [True, False])
@pytest.mark.parametrize("algorithm", ["adamw", "mini", "factored"])
def test_a_gradient_that_comes_and_goes_changes_no_table(
    algorithm, unsharded, watcher, monkeypatch
):
    """For a sharded tensor, another rank says at one step that it has the missing gradient."""
    held, form = [roles.matrix("linear", (5, 64))] * 3, Format("bfloat16")
    ours, theirs = Table("triton", algorithm, form, held), on_the_cpu(algorithm, form, held)
    entries = [replace(entry, unsharded=unsharded) for entry in ours.entries]
    ours.kernel = backends.build_kernel("triton", entries, ours.ops)
    for seed, missing in enumerate([(), (0,), (1, 2), (0,)]):
        for table in (ours, theirs):
            set_gradients(table.weights, seed)
            found = [misaligned(table.weights[0].grad), *(x.grad for x in table.weights[1:])]
            gradients = [None if at in missing else x for at, x in enumerate(found)]
            args = KernelArgs([Hyperparameters(0.01, 0.9, 0.99, 1e-8, 0.1)], gradients)
            table.kernel.reduce(args)
            table.kernel.sums[1] += seed == 2 and not unsharded
            table.kernel.apply(args)
        monkeypatch.setattr(ours.kernel, "_schedule", None)
    assert [int(entry.step) for entry in ours.entries] == [2, 4 - unsharded, 3]
    ours.assert_agrees_with(theirs)


@pytest.mark.parametrize("algorithm", ["adamw", "mini"])
def test_offsets_and_indices_beyond_32_bits(algorithm, triton_device):
    """The end of a huge matrix, far into buffers of which only that end is real."""
    role, offset = roles.matrix("linear", (256, 20_000_000)), 2**46 + 8
    held, form = [(role, FlatShard(role.numel - 4104, role.numel))], Format("bfloat16")

    class FarOps(TorchOps):
        def address(self, x):
            return x.data_ptr() - offset * x.element_size() * (
                x.shape == (4104,) and x.itemsize == 2
            )

    class FarTable(Table):
        def __init__(self, backend, device):
            super().__init__("portable", algorithm, form, held, FarOps(device), offset)
            self.entries = [replace(self.entries[0], v_offset=offset)]
            self.kernel = backends.build_kernel(backend, self.entries, self.ops)

    ours, theirs = FarTable("triton", torch.empty(0).device), FarTable("numba", torch.device("cpu"))
    before = ours.weights[0].clone()
    for table in (ours, theirs):
        table.step(0)
    assert (ours.weights[0] != before).float().mean() > 0.9
    ours.assert_agrees_with(theirs)


@pytest.mark.parametrize("cls", ADAMS)
def test_a_matrix_of_more_than_2_to_the_31_elements(cls, triton_device):
    if triton_device != "cuda" or torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs a GPU with 20 GiB free")
    weight = nn.Parameter(torch.zeros(2**15 + 8, 2**16, dtype=torch.bfloat16))
    weight.grad = torch.ones_like(weight)
    cls([("w", weight)], lr=0.125, moments="fp8", master_bits=24, backend="triton").step()
    assert [float(end) for end in weight.detach().aminmax()] == [-0.125, -0.125]


@pytest.fixture
def launches(triton_device, monkeypatch):
    """Each launch's variant. Nothing runs."""
    seen = []
    monkeypatch.setattr(check, "check", lambda *_: None)
    monkeypatch.setattr(compiler, "launcher", lambda variant, _: lambda *_: seen.append(variant))
    return seen


def launches_of(cls, shapes, launches, **options):
    parameters = [nn.Parameter(torch.empty(shape)) for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.empty_like(parameter)
    launches.clear()
    cls([(f"w{i}", p) for i, p in enumerate(parameters)], backend="triton", **options).step()
    return list(launches)


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
@pytest.mark.parametrize("cls", ADAMS)
def test_448_lora_tensors_run_the_same_kernels_as_one_large_one(cls, max_grad_norm, launches):
    lora = launches_of(cls, [(8, 512), (512, 8)] * 224, launches, max_grad_norm=max_grad_norm)
    assert lora == launches_of(cls, [(1024, 1536)], launches, max_grad_norm=max_grad_norm, lr=0.3)
    assert 3 <= len(lora) <= 6


@pytest.mark.parametrize("algorithm", ["adamw", "mini", "factored"])
@pytest.mark.parametrize("axis", ["rows", "columns"])
def test_scratch_memory_is_under_a_fortieth_of_a_byte_for_each_parameter(
    algorithm, axis, triton_device, monkeypatch
):
    role = roles.matrix("linear", (4096, 11008), axis)
    small = Table("portable", algorithm, Format(moments="fp8"), [(role, FlatShard(0, 8))])
    entry = replace(small.entries[0], slabs=FlatShard(0, role.numel).slabs(role.view))
    built = tables.Tables([entry], small.ops)
    assert sum(array.nbytes for array in [built.sums, *built._kept]) < role.numel / 40


class NoReading(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "the host would wait"
        return function(*arguments, **(options or {}))


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_the_host_does_not_wait_with_clipping_or_a_scaler(max_grad_norm, triton_device):
    model = nn.Linear(16, 8)
    lr = torch.tensor(1e-3) if triton_device == "cuda" else 1e-3
    optimizer = mm.AdamMini(model, lr=lr, max_grad_norm=max_grad_norm, backend="triton")
    scaler = torch.amp.GradScaler(triton_device)
    scaler.scale(torch.ones(()))
    train(model, optimizer, 1)
    guard = torch.cuda.set_sync_debug_mode if triton_device == "cuda" else lambda mode: None
    guard("error")
    try:
        with NoReading():
            scaler.step(optimizer)
    finally:
        guard("default")
    assert optimizer.state[model.weight]["step"] == 2


def test_a_step_is_queued_on_the_current_stream_of_its_own_device(triton_device):
    if triton_device != "cuda":
        pytest.skip("needs a GPU")
    device, found = torch.device("cuda", torch.cuda.device_count() - 1), []
    for stream in (torch.cuda.default_stream(device), torch.cuda.Stream(device)):
        with torch.cuda.stream(stream):
            torch.manual_seed(0)
            model = nn.Linear(256, 256, device=device)
            optimizer = mm.AdamMini(model)
            train(model, optimizer, 1)
            # The host runs far ahead, so a step on another stream, or with a later step's
            # options, would not see what this one must.
            torch.cuda._sleep(200_000_000)
            for step in range(20):
                for parameter in model.parameters():
                    parameter.grad = parameter.grad.roll(1)
                optimizer.param_groups[0]["lr"] = 1e-3 * step
                with torch.cuda.device(0):
                    optimizer.step()
                if stream == torch.cuda.default_stream(device):
                    stream.synchronize()
            found.append(snapshot(model, optimizer))
    assert optimizer.backends == ("triton",)
    assert found[0] == found[1]


class PretendGpu(TorchOps):
    """Host memory that is called a GPU's, so that `auto` tries Triton in the interpreter."""

    kind = "cuda"
    upload = staticmethod(torch.tensor)
    current = staticmethod(nullcontext)

    def stream(self):
        return 0


@pytest.fixture
def first_use(triton_device, monkeypatch):
    """Builds a table on a GPU that has not been used before."""
    monkeypatch.setattr(backends, "_warned", set())
    monkeypatch.setattr(check, "_passed", set())
    monkeypatch.setattr(compiler, "_plain", set())
    monkeypatch.setattr(compiler, "DEVICE_KIND", "cuda")
    ops = PretendGpu(torch.device("cpu")) if triton_device == "cpu" else None
    return lambda backend: Table(backend, "mini", Format(), [ROLES[4]], ops)


def test_auto_picks_triton_and_checks_it_once(first_use, monkeypatch):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert first_use("auto").kernel.name == "triton"
        monkeypatch.setattr(check, "_compare", None)
        assert first_use("auto").kernel.name == "triton"


@pytest.mark.parametrize("place", [misaligned, with_gaps])
def test_each_variant_is_checked_on_several_tiles_before_its_first_use(
    place, first_use, monkeypatch
):
    table, real, grids = first_use("triton"), compiler.launcher, []

    def lose_the_new_variant(variant, ops):
        lost = variant.kernel == "fuse" and variant.access != records.WIDE
        return (lambda grid, *_: grids.append(grid)) if lost else real(variant, ops)

    monkeypatch.setattr(compiler, "launcher", lose_the_new_variant)
    before = raw([table.weights, table.states])
    with pytest.raises(ValueError, match=r"differs from the portable.*(plain|strided) accesses"):
        table.step(0, place=place)
    assert set(grids) == {3}
    assert raw([table.weights, table.states]) == before
    monkeypatch.setattr(compiler, "launcher", real)
    table.step(0, place=place)


def test_a_torch_without_a_gpu_is_hidden_from_tritons_driver(monkeypatch):
    class Drivers:
        active = property(lambda self: "torch" in sys.modules)

    monkeypatch.setattr(compiler.triton.runtime, "driver", Drivers())
    assert compiler._driver() == torch.cuda.is_available()
    assert sys.modules["torch"] is torch


def uninstall(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)


def leave_the_interpreter_on(monkeypatch):
    monkeypatch.setattr(compiler, "DEVICE_KIND", "cpu")


def break_the_compiler(monkeypatch):
    def fail(*_):
        raise ValueError("a listing") from RuntimeError("more\nFailed to find C compiler.")

    monkeypatch.setattr(compiler, "launcher", fail)


def lose_a_kernel(monkeypatch):
    real = compiler.launcher
    monkeypatch.setattr(
        compiler, "launcher", lambda v, a: (lambda *_: None) if v.kernel == "fuse" else real(v, a)
    )


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (uninstall, r"not installed \(pip install .triton[=~]=3"),
        (leave_the_interpreter_on, "TRITON_INTERPRET is set"),
        (break_the_compiler, "RuntimeError: Failed to find C compiler.*apt install gcc"),
        (lose_a_kernel, "of the weight differs from the portable"),
    ],
)
def test_auto_warns_once_and_triton_raises(fault, cause, first_use, monkeypatch):
    fault(monkeypatch)
    with pytest.warns(UserWarning, match=cause) as caught:
        built = [first_use("auto") for _ in range(2)]
    assert len([each for each in caught if each.category is UserWarning]) == 1
    assert [table.kernel.name for table in built] == ["portable"] * 2
    with pytest.raises(ValueError, match=cause):
        first_use("triton")


def test_a_lack_of_memory_is_no_reason_to_fall_back(first_use, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(TorchOps, "zeros", fail)
    with pytest.raises(torch.OutOfMemoryError):
        first_use("auto")
    assert not backends._warned


def test_triton_refuses_cpu_tensors_outside_the_interpreter(first_use):
    model = nn.Linear(2, 2, device="cpu")
    with pytest.raises(ValueError, match="GPUs, and these are on cpu"):
        train(model, mm.AdamW(model, backend="triton"), 1)
