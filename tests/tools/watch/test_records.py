"""The size of the records, and the precision of the gradient norms in them."""

import math

import numpy as np
import pytest

from minimoment.tools.watch import norm_codec
from minimoment.tools.watch.judging.judge import Judge
from minimoment.tools.watch.readings import Parameters, Reading
from minimoment.tools.watch.records import RecordWriter


@pytest.mark.parametrize("digits", [2, 4])
def test_sizes_come_back(digits):
    norms = np.array([0, math.inf, math.nan, *np.geomspace(1e-11, 1e7, 200)])
    back = norm_codec.decode(norm_codec.encode(norms, digits), len(norms))
    assert back[0] == 0
    assert np.isnan(back[1:3]).all()
    assert back[3:] == pytest.approx(norms[3:], rel=0.51 * norm_codec.precision(digits), abs=0)


def bytes_of(folder, count, steps, norm_at=lambda _: 1.0):
    """The bytes of the steps' lines, for a model with the most layers that are kept apart."""
    names = [f"layers.{i % 48}.{i}" for i in range(count)]
    parameters = Parameters(names, np.ones(count), [""])
    judge = Judge(parameters, RecordWriter(folder, {"parameters": names}, pytest.fail))
    others = {"labels": 4_000_000, "weights": "0" * 10, "data": "0" * 5}
    for step in steps:
        norms, order = np.full(count, norm_at(step) / 3), np.arange(count)
        figures = (1 / 3, 1e-5 / 3, 65536.0, False, norms, norms, order / 7e4, order)
        judge.process(Reading(step, 8, 8, *figures, False, None, **others))
    return len((folder / "start-0001.jsonl").read_bytes().partition(b"\n")[2])


@pytest.mark.parametrize("count", [291, 295, 18_867], ids=["llama-8b", "worst", "qwen3-30b-moe"])
def test_100_000_steps_stay_under_100_mb(tmp_path, count):
    """Each check adds three figures, and the steps with four digits take 1.5 MB more."""
    late = bytes_of(tmp_path, count, range(99_937, 100_001)) / 64
    assert 100_000 * (late + 90 / 10) + 3e6 / (2 if count < 300 else 1) < 100e6
    assert sum(count * 4 for n in range(1, 100_001) if norm_codec.digits_at(n, count) == 4) <= 3e6


def test_a_fault_that_keeps_coming_back_fills_neither_the_records_nor_the_log(tmp_path, caplog):
    bytes_of(tmp_path, 3, range(1, 201), lambda step: math.nan if step % 2 else 1.0)
    assert (tmp_path / "start-0001.jsonl").read_text().count('{"finding"') == 20
    assert len(caplog.records) == 20
