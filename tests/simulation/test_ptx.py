"""The interpreter, on values worked out from the PTX manual, and what it refuses."""

import numpy as np
import pytest

from tests.simulation.ptx.kernel import Kernel
from tests.simulation.ptx.memory import DeviceFaultError, GlobalMemory
from tests.simulation.ptx.parser import UnknownPtxError

MODULE = """
.visible .entry test(.param .u64 out)
{
.reg .pred %p<2>; .reg .b16 %h<2>; .reg .b32 %r<8>; .reg .b64 %d<2>; .reg .b64 out, own;
ld.param.u64 out, [out]; mov.u32 %r7, %tid.x; mad.wide.u32 own, %r7, 8, out;
BODY;
ret;
}
"""
ONE, NAN, INF = "0f3F800000", "0f7FC00000", "0f7F800000"


def run(body, threads=32, programs=1, warp_order=0):
    """Each thread has 8 bytes of the result at `own`, and the program has 512 shared ones."""
    out = np.zeros(threads, np.uint64)
    kernel = Kernel(MODULE.replace("BODY", body), threads, shared_bytes=512)
    kernel.launch(
        programs, [out.ctypes.data], GlobalMemory([(out.ctypes.data, out.nbytes)]), warp_order
    )
    return out.tolist()


def result(body, **options):
    """What each thread leaves in %r0 or, if the body has it, in %d0."""
    store = "b64 [own], %d0" if "%d0" in body else "b32 [own], %r0"
    return run(f"{body}; st.global.{store}", **options)


@pytest.mark.parametrize(
    ("statement", "bits"),
    [
        ("add.s32 %r0, 0x7FFFFFFF, 1", 0x80000000),
        ("sub.s64 %d0, 0, 1", 2**64 - 1),
        ("neg.s32 %r0, 5", 0xFFFFFFFB),
        ("abs.s32 %r0, -5", 5),
        ("min.s32 %r0, -1, 1", 0xFFFFFFFF),
        ("min.u32 %r0, -1, 1", 1),
        ("max.s32 %r0, -1, 1", 1),
        ("mul.lo.s32 %r0, 0x10001, 0x10001", 0x20001),
        ("mul.hi.u32 %r0, -1, -1", 0xFFFFFFFE),
        ("mul.hi.s32 %r0, -1, 1", 0xFFFFFFFF),
        ("mul.wide.s32 %d0, -2, 3", 2**64 - 6),
        ("mul.wide.u32 %d0, -1, 2", 2**33 - 2),
        ("mad.lo.s32 %r0, 3, 4, -2", 10),
        ("div.s32 %r0, -7, 2", 0xFFFFFFFD),
        ("div.u32 %r0, -7, 2", 0x7FFFFFFC),
        ("rem.s32 %r0, -7, 2", 0xFFFFFFFF),
        ("and.b32 %r0, 12, 10", 8),
        ("or.b32 %r0, 12, 10", 14),
        ("xor.b32 %r0, 12, 10", 6),
        ("not.b32 %r0, 0", 0xFFFFFFFF),
        ("bfe.u32 %r0, 0xABCD, 4, 8", 0xBC),
        ("bfe.s32 %r0, 0xABCD, 4, 8", 0xFFFFFFBC),
        ("bfe.s32 %r0, -1, 4, 0", 0),
        ("bfe.s32 %r0, 0x80000000, 28, 8", 0xFFFFFFF8),
        ("bfi.b32 %r0, 0xF12, 0xABCD, 4, 8", 0xA12D),
        ("shl.b32 %r0, 1, 32", 0),
        ("shr.u32 %r0, -8, 1", 0x7FFFFFFC),
        ("shr.s32 %r0, -8, 40", 0xFFFFFFFF),
        ("shf.l.wrap.b32 %r0, 0x80000000, 1, 33", 3),
        ("shf.r.clamp.b32 %r0, 1, 2, 40", 2),
        ("prmt.b32 %r0, 0x33221100, 0x77665544, 0x7610", 0x77661100),
        ("prmt.b32 %r0, 0x7F80, 0, 0x9880", 0x00FFFF80),
        # 1 + 2**-24 is a tie, which goes to the even neighbour.
        (f"add.rn.f32 %r0, {ONE}, 0f33800000", 0x3F800000),
        (f"sub.rn.f32 %r0, {INF}, {INF}", 0x7FFFFFFF),
        ("mul.rn.f32 %r0, 0f00800000, 0f3F000000", 0x00400000),
        (f"div.rn.f32 %r0, {ONE}, 0f40400000", 0x3EAAAAAB),
        # (1 + 2**-23)**2 - (1 + 2**-22) is 2**-46 only if it is rounded once.
        ("fma.rn.f32 %r0, 0f3F800001, 0f3F800001, 0fBF800002", 0x28800000),
        ("sqrt.rn.f32 %r0, 0f40000000", 0x3FB504F3),
        ("rcp.rn.f32 %r0, 0f40800000", 0x3E800000),
        ("neg.f32 %r0, 0f00000000", 0x80000000),
        ("abs.f32 %r0, 0fBF800000", 0x3F800000),
        (f"max.f32 %r0, {NAN}, {ONE}", 0x3F800000),
        (f"max.NaN.f32 %r0, {NAN}, {ONE}", 0x7FFFFFFF),
        ("min.f32 %r0, 0f00000000, 0f80000000", 0x80000000),
        ("rcp.approx.ftz.f32 %r0, 0f80000001", 0xFF800000),
        ("rcp.approx.ftz.f32 %r0, 0f7F000000", 0),
        ("sqrt.approx.f32 %r0, 0f00000008", 0x1B000000),
        ("rcp.approx.ftz.f64 %d0, 0d4008000000000001", 0x3FD5555500000000),
        ("setp.lt.s32 %p0, -1, 0; selp.b32 %r0, 1, 2, %p0", 1),
        ("setp.lt.u32 %p0, -1, 0; selp.b32 %r0, 1, 2, %p0", 2),
        (f"setp.ne.f32 %p0, {NAN}, {ONE}; selp.b32 %r0, 1, 2, %p0", 2),
        (f"setp.neu.f32 %p0, {NAN}, {ONE}; selp.b32 %r0, 1, 2, %p0", 1),
        (f"setp.nan.f32 %p0, {ONE}, {NAN}; selp.b32 %r0, 1, 2, %p0", 1),
        ("mov.b32 %r1, 0x180; cvt.s32.s8 %r0, %r1", 0xFFFFFF80),
        ("cvt.u64.u32 %d0, -1", 0xFFFFFFFF),
        ("cvt.s64.s32 %d0, -1", 2**64 - 1),
        ("cvt.rn.f32.s32 %r0, 16777219", 0x4B800002),
        ("mov.b16 %h0, 1; cvt.f32.f16 %r0, %h0", 0x33800000),
        ("cvt.rn.f32.f64 %r0, 0d3FF0000010000001", 0x3F800001),
        ("mov.b32 %r1, 0x12345678; mov.b32 {%h0, %h1}, %r1; mov.b32 %r0, {%h1, %h0}", 0x56781234),
        ("st.shared.b8 [global_smem], 0x80; ld.shared.s8 %r0, [global_smem]", 0xFFFFFF80),
        ("ld.shared.b32 %r0, [global_smem+8]", 0xFFFFFFFF),
    ],
)
def test_an_instruction(statement, bits):
    assert hex(result(statement)[0]) == hex(bits)


@pytest.mark.parametrize(
    ("shuffle", "source"),
    [
        ("bfly.b32 %r0, %r7, 4, 31", lambda t: t ^ 4),
        ("idx.b32 %r0, %r7, 3, 31", lambda t: t // 32 * 32 + 3),
        ("up.b32 %r0, %r7, 2, 0", lambda t: t - 2 if t % 32 >= 2 else t),
        ("down.b32 %r0, %r7, 2, 31", lambda t: t + 2 if t % 32 < 30 else t),
    ],
)
def test_a_shuffle_stays_within_its_warp(shuffle, source):
    assert result(f"shfl.sync.{shuffle}, -1", threads=64) == [*map(source, range(64))]


@pytest.mark.parametrize("turned", ["", ".trans"])
def test_a_lane_gets_two_neighbours_of_a_matrix(turned):
    """Shared memory holds the numbers 0 to 63, as an 8 x 8 matrix."""
    found = result(f"""
        mad.lo.s32 %r1, %r7, 0x20002, 0x10000; shl.b32 %r2, %r7, 2; st.shared.b32 [%r2], %r1;
        shl.b32 %r2, %r7, 4; ldmatrix.sync.aligned.m8n8.x1{turned}.shared.b16 {{%r0}}, [%r2]
    """)
    matrix = np.arange(64).reshape(8, 8)
    pairs = (matrix.T if turned else matrix).reshape(32, 2)
    assert found == (pairs[:, 0] | pairs[:, 1] << 16).tolist()


def test_threads_leave_a_loop_at_their_own_times():
    assert result("""
        mov.b32 %r0, 0; mov.b32 %r1, %r7;
        $again: setp.eq.s32 %p0, %r1, 0; @%p0 bra $done;
        add.s32 %r0, %r0, %r1; add.s32 %r1, %r1, -1; bra.uni $again;
        $done: @!%p0 mov.b32 %r0, 0
    """) == [sum(range(thread + 1)) for thread in range(32)]


@pytest.mark.parametrize("warp_order", [1, -1])
def test_a_missing_barrier_shows(warp_order):
    swap = """
        shl.b32 %r1, %r7, 2; st.shared.b32 [%r1], %r7; bar.sync 0;
        xor.b32 %r1, %r1, 128; ld.shared.b32 %r0, [%r1]
    """
    swapped, options = [t ^ 32 for t in range(64)], {"threads": 64, "warp_order": warp_order}
    assert result(swap, **options) == swapped
    assert result(swap.replace("bar.sync 0;", ""), **options) != swapped


@pytest.mark.parametrize(
    "statement",
    [
        "tanh.approx.f32 %r0, %r1",
        "add.rz.f32 %r0, %r1, %r1",
        "add.f32 %r0, %r1, %r1",
        "add.sat.s32 %r0, %r1, %r1",
        "add.s32 %r0, %r1",
        "mov.u32 %r0, %clock",
        "atom.global.add.u32 %r0, [own], 1",
        ".local .b8 spilt[8]",
    ],
)
def test_what_it_does_not_know_is_refused_even_where_it_would_not_run(statement):
    with pytest.raises(UnknownPtxError):
        run(f"ret; {statement}")


@pytest.mark.parametrize(
    ("statement", "error"),
    [
        ("ld.global.b32 %r0, [own+2]", "misaligned"),
        ("ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [own]", "misaligned"),
        ("st.global.b64 [own+8], %d0", "illegal"),
        ("ld.global.b8 %h0, [own+-1]", "illegal"),
        ("ld.shared.b32 %r0, [global_smem+512]", "illegal"),
        ("setp.eq.s32 %p0, %r7, 0; @%p0 shfl.sync.idx.b32 %r0, %r7, 0, 31, -1", "part of a warp"),
    ],
)
def test_a_bad_access_is_a_fault(statement, error):
    with pytest.raises(DeviceFaultError, match=error):
        run(statement, programs=2)


def test_a_masked_access_is_none():
    assert run("setp.lt.u32 %p0, %r7, 31; @%p0 st.global.b64 [own+8], 7") == [0, *[7] * 31]
