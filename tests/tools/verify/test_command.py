"""`minimoment verify` as a process: its statuses, what it writes, and how it ends its ranks."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.ranks import launch

pytestmark = pytest.mark.slow


@pytest.fixture
def start(tmp_path):
    """Starts the command in an empty home, temporary folder and working folder."""
    started = []
    for name in ("home", "tmp", "work"):
        (tmp_path / name).mkdir()
    folders = {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path / "tmp")}

    def start(*words):
        started.append(
            subprocess.Popen(
                [sys.executable, "-m", "minimoment", "verify", *map(str, words), "--use_cpu"],
                env=os.environ | folders,
                cwd=tmp_path / "work",
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                # A shell starts a background job, such as this test run may be, deaf to Ctrl-C.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        )
        return started[-1]

    yield start
    for command in started:
        command.kill()
        command.communicate()


def left_behind(tmp_path):
    return list(tmp_path.glob("*/*"))


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def ranks_of(command):
    """Once they run their own program. To suspend one before that would block the command."""

    def ranks():
        children = psutil.Process(command.pid).children()
        return [child for child in children if "minimoment.tools.verify.rank" in child.cmdline()]

    wait_for(lambda: len(ranks()) == 2)
    return ranks()


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_mismatch_is_status_1_and_nothing_is_left_behind(start, tmp_path):
    theirs = str(tmp_path / "work" / "theirs")
    config = {
        "zero_optimization": {
            "stage": 3,
            "offload_optimizer": {"device": "nvme", "nvme_path": theirs},
        },
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
        "csv_monitor": {"enabled": True, "output_path": theirs},
        "tensorboard": {"enabled": True},
    }
    (tmp_path / "ds.json").write_text(json.dumps(config))
    command = start(tmp_path / "ds.json", "--optim", "adafactor")
    out, err = command.communicate()
    assert command.returncode == 1, err
    assert "Mismatch in optimizer. DeepSpeedCPUAdam stepped, and not adafactor" in out
    assert all(words in out for words in ("NVMe", "csv_monitor", "CUDA streams", "scaled down"))
    assert left_behind(tmp_path) == []


def test_under_a_launcher_its_ranks_are_used_and_rank_0_prints_json():
    words = ["--zero_stage", "2", "--gradient_accumulation_steps", "2", "--json"]
    output = launch(3, "-m", "minimoment", "verify", *words)
    report = json.loads(output[output.index("{") :])
    assert (report["sound"], report["findings"], report["run"]["ranks"]) == (True, [], 3)
    assert all(check["error"] <= check["tolerance"] for check in report["checks"])


def test_a_config_that_deepspeed_rejects_is_status_2(start, tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 2, "overlap_com": true}}')
    command = start(tmp_path / "ds.json")
    out, err = command.communicate()
    assert (command.returncode, out) == (2, "")
    assert "overlap_com" in err
    assert "Traceback" not in err


def test_a_time_out_ends_ranks_that_hang(start, tmp_path):
    command = start("--zero_stage", "2", "--timeout", "3")
    ranks = ranks_of(command)
    for rank in ranks:
        rank.suspend()
    _, err = command.communicate()
    assert command.returncode == 2
    assert "--timeout" in err
    assert not any(map(alive, ranks))
    assert left_behind(tmp_path) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_ranks(start, tmp_path, number):
    command = start("--zero_stage", "2")
    ranks = ranks_of(command)
    wait_for(lambda: list(tmp_path.glob("tmp/*/1.phase")))
    command.send_signal(number)
    _, err = command.communicate()
    assert command.returncode == 128 + number
    assert "Traceback" not in err
    assert not any(map(alive, ranks))
    assert left_behind(tmp_path) == []


def test_the_ranks_do_not_outlive_a_command_that_is_killed(start, tmp_path):
    command = start("--zero_stage", "2")
    ranks = ranks_of(command)
    command.kill()
    wait_for(lambda: not any(map(alive, ranks)))
    assert list(tmp_path.glob("tmp/*/*.report")) == []


def test_a_rank_that_dies_is_status_2(start, tmp_path):
    command = start("--zero_stage", "2")
    first, second = ranks_of(command)
    second.kill()
    _, err = command.communicate()
    assert command.returncode == 2
    assert "killed by signal 9" in err
    assert not alive(first)
