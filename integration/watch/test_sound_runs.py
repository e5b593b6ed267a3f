"""Sound runs on real ranks have no error or warning, under every engine and precision."""

import functools

import pytest

from tests.tools.watch import on_ranks

ENGINES = (
    *("ddp", "fsdp1", "fsdp2", "zero0", "zero1", "zero2", "zero3"),
    *("zero1,offload", "zero2,offload", "zero3,offload"),
)
#: Each precision with and without accumulation, and with and without clipping. One that is run
#: `twice` must end with the same bits when it is not watched.
SETTINGS = (
    *("lora,accumulate,ours", "moe,clip"),
    *("bf16,moe,accumulate,clip,ours", "bf16,qwen2,twice"),
    *("fp16,qwen2,accumulate,clip", "fp16,lora,ours"),
)
#: In DeepSpeed 0.20.3, stage 0 in fp16 is not sound: see tests/tools/watch/test_engines.py.
EVERY_PAIR = [f"{a},{b}" for a in ENGINES for b in SETTINGS if a != "zero0" or "fp16" not in b]
#: Those of one launch, and its ranks.
LAUNCHES = {
    "torch": (2, [name for name in EVERY_PAIR if "zero" not in name]),
    "deepspeed": (2, [name for name in EVERY_PAIR if "zero" in name]),
    "others": (
        2,
        [
            *("zero1,bf16,fp32sums", "zero2,offload,accumulate,early", "tp", "fsdp1,whole"),
            *("fsdp2,backward,ours,bf16", "fsdp2,backward,accumulate,ours,twice"),
            *("ddp,muon,twice", "fsdp1,muon", "fsdp2,muon,clip", "zero2,muon", "zero3,muon,bf16"),
        ],
    ),
    "four": (4, ["hsdp,accumulate", "hsdp,ours,bf16,clip"]),
    # DeepSpeed compiles its own optimizers first, which takes minutes.
    "compiled": (2, ["zero0,bf16,own", "zero2,offload,own,clip", "zero3,offload,own,fp16,clip"]),
}


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    @functools.cache
    def launch(name):
        (world, runs), folder = LAUNCHES[name], tmp_path_factory.mktemp(name)
        try:
            on_ranks.run_all(folder, runs, world, timeout=3600)
        except AssertionError as failure:
            return folder, failure
        return folder, None

    return launch


@pytest.mark.parametrize(
    ("launch", "name"), [(launch, name) for launch, (_, runs) in LAUNCHES.items() for name in runs]
)
def test_a_sound_run_has_no_findings(launched, launch, name):
    folder, failure = launched(launch)
    assert failure is None
    on_ranks.assert_sound(folder / name)
