"""Test and measure minimoment on a GPU, and write each result to a folder as it comes.

The exit status is 0 if all ran and passed, 1 if not, and 2 if there is no such device.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

from benchmarks.gpu_report.processes import Task, run
from benchmarks.gpu_report.tables import markdown

#: The flags of `minimoment bench`, the most telling first.
FORMATS = (
    "--dtype fp32",
    "--dtype bf16",
    "--shapes lora",
    "--dtype bf16 --optim_args momentum=false,master_bits=20",
    "--dtype bf16 --optim_args moments=fp8,master_bits=24",
    "--dtype bf16 --max_grad_norm 1",
    "--dtype bf16 --optim_args moments=fp8,master_bits=16",
    "--dtype bf16 --optim_args moments=fp32",
    "--dtype fp32 --optim_args moments=fp8",
    "--dtype bf16 --optim_args momentum=false,master_bits=16",
    "--dtype fp16",
    "--dtype fp16 --optim_args momentum=false,master_bits=20",
    "--shapes in_out",
    "--dtype bf16 --optim muon,muon_factored",
)
#: The flags of `minimoment plan`, for the runs of the Trainer.
SETUPS = (
    "--optim adamw_factored",
    "--optim adamw_torch_fused",
    "--optim adamw_factored --optim_args moments=fp8,master_bits=24 "
    "--gradient_checkpointing true --gradient_accumulation_steps 2",
    "--optim adamw_mini --lora_rank 16",
)
#: The flags of `benchmarks.one_card.large`, which trains Llama-3-8B's shape. `--card` limits the
#: GPU to the GiB that such a card has. From the third step, tensors stay on a GPU that has room.
LARGE = (
    "--mode layerwise --master_bits 20 --tokens 4096 --accumulation 8 --steps 3 --card 23.5",
    "--mode ordinary --tokens 4096 --accumulation 8",
    "--mode step_in_backward --master_bits 20 --tokens 2048 --accumulation 8",
)
#: The same under offload.
OFFLOADED = (
    "--mode offload --master_bits 20 --tokens 2048 --accumulation 8 --card 7.5",
    "--mode offload --master_bits 20 --tokens 2048 --accumulation 8 --card 15.5 --shape 32b",
    "--mode offload --adamw --tokens 4096 --accumulation 8 --steps 3 --card 23.5",
)
#: Each part's share of the time, in their order. The next part gets any time left over.
_SHARES = {"machine": 3, "first_steps": 6, "tests": 13, "steps": 6, "peers": 4, "trainers": 9}
_SHARES |= {"peaks": 4, "one_card": 17, "gradients": 3, "offload": 35}
#: The GPU memory that is allowed for a small process, and for a Trainer.
_SMALL_BYTES, _TRAINER_BYTES = 2 << 30, 16 << 30
_MOST_PROCESSES = 16
#: How often a process of the tests may be started, in a run in which they keep crashing.
_LIVES = 20


class Report:
    """The parts of a report, and the files that are rewritten whenever a process ends."""

    def __init__(self, folder: Path, device: str, seconds: float, parts: Sequence[str]) -> None:
        shares = {part: share for part, share in _SHARES.items() if part in ("machine", *parts)}
        #: The share of the time by which each part that runs must end.
        self._ends = dict(zip(shares, accumulate(shares.values()), strict=True))
        self.folder, self.device, self.seconds = folder, device, seconds
        self.figures: dict[str, Any] = {part: {} for part in _SHARES}
        self.tasks: list[Task] = []
        self._began = time.monotonic()
        self._outcomes = folder / "tests.jsonl"
        # With several GPUs in sight, the Trainer would use them all.
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        self._environment = {"CUDA_VISIBLE_DEVICES": first, "HF_HUB_OFFLINE": "1"}
        self._environment["OMP_NUM_THREADS"] = "1"
        # The processes that share the tests must all list them in one order.
        self._environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONHASHSEED": "0"}
        (folder / "logs").mkdir(parents=True, exist_ok=True)

    def describe_machine(self) -> None:
        self._measure_whole("machine", ["benchmarks.gpu_report.machine", self.device])

    def take_first_steps(self, formats: Sequence[str]) -> None:
        """Compile every format's kernels side by side, so that no timed run waits for them."""
        flags = "--size 200K --rounds 1 --peers none"
        tasks = {each: self._bench("first_steps", each, flags) for each in formats}
        self._measure("first_steps", tasks, self._width(_SMALL_BYTES))

    def time_steps(self, formats: Sequence[str]) -> None:
        """One process times them all, so a format whose first step has failed is left out."""
        failed = {task.name for task in self.tasks if task.status != "ok"}
        sound = [each for each in formats if f"first_steps {each}" not in failed]
        self._measure_whole("steps", ["benchmarks.gpu_report.steps", self.device, *sound])

    def time_trainers(self) -> None:
        self._measure_whole("trainers", ["benchmarks.performance.trainers", self.device])

    def train(self, setups: Sequence[str]) -> None:
        module = ["benchmarks.gpu_report.trainer", self.device]
        tasks = {each: self._task("peaks", each, [*module, *each.split()]) for each in setups}
        self._measure("peaks", tasks, self._width(_TRAINER_BYTES))

    def train_large(self, part: str, script: str, runs: Sequence[str]) -> None:
        """Run these one at a time, since each may fill the GPU. One that cannot fit is skipped."""
        module = [f"benchmarks.one_card.{script}", "--device", self.device]
        tiny = ["--tiny", "--tokens", "32"] if self.device == "cpu" else []
        tasks = {each: self._task(part, each, [*module, *each.split(), *tiny]) for each in runs}
        for task in tasks.values():  # Under offload, the host copies and steps.
            cores = str(self.figures["machine"]["cores"])
            task.environment = task.environment | {"OMP_NUM_THREADS": cores}
        self._measure(part, tasks, 1)

    def test(self, files: Sequence[str]) -> None:
        width = self._width(_SMALL_BYTES)

        def workers(words: list[str]) -> Iterator[Task]:
            # The tasks after the first `width` are spares. One starts when a test process crashes.
            for number in range(_LIVES * width):
                if number >= width and "not run" not in self.figures["tests"].values():
                    return
                yield self._task("tests", "", words)

        with tempfile.TemporaryDirectory() as claims:
            words = ["pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
            words += ["-p", "benchmarks.gpu_report.sharing", *["--gpu"] * (self.device != "cpu")]
            words += [f"--claims={claims}", f"--outcomes={self._outcomes}", *files]
            run(workers(words), width, self._deadline("tests"), self._ended)

    def time_peers(self) -> None:
        flags = "--dtype bf16 --optim adamw_factored --max_grad_norm 1"
        self._measure("peers", {"all": self._bench("peers", flags, "--rounds 7")}, 1)

    @property
    def sound(self) -> bool:
        """Whether every task ran and passed, except for `peers`, which runs others' code."""
        ours = (task for task in self.tasks if not task.name.startswith("peers"))
        passed = set(self.figures["tests"].values()) <= {"passed", "skipped"}
        reports = self.figures["first_steps"].values()
        fell_back = any(r["backend"] == "portable" for each in reports for r in each["results"])
        return passed and not fell_back and all(task.status in ("ok", "skipped") for task in ours)

    def write(self) -> None:
        if self._outcomes.exists():  # What follows the last line feed is still being written.
            lines = map(json.loads, self._outcomes.read_text().split("\n")[:-1])
            tests = self.figures["tests"] = {}
            for line in lines:
                if line["outcome"] != "not run" or line["test"] not in tests:
                    tests[line["test"]] = line["outcome"]
        tasks = [
            {"name": t.name, "status": t.status, "seconds": t.seconds, "log": f"logs/{t.log.name}"}
            for t in self.tasks
        ]
        report = {**self.figures, "tasks": tasks}
        for name, text in (("report.json", json.dumps(report)), ("report.md", markdown(report))):
            draft = self.folder / f"{name}.part"
            draft.write_text(text, "utf-8")
            draft.replace(self.folder / name)

    def _bench(self, part: str, flags: str, more: str) -> Task:
        small = "--size 200K" if self.device == "cpu" else ""
        words = f"minimoment bench --json --device {self.device} {small} {flags} {more}"
        return self._task(part, flags, words.split())

    def _task(self, part: str, flags: str, module: list[str]) -> Task:
        log = self.folder / "logs" / f"{len(self.tasks):02}-{part}.log"
        task = Task(f"{part} {flags}".strip(), [sys.executable, "-m", *module], log)
        task.environment = self._environment
        self.tasks.append(task)
        return task

    def _width(self, each: int) -> int:
        """How many processes may run at once, given the GPU bytes that each needs."""
        machine = self.figures["machine"]
        return max(1, min(machine["cores"], machine.get("free_bytes", 0) // each, _MOST_PROCESSES))

    def _deadline(self, part: str) -> float:
        return self._began + self._ends[part] / max(self._ends.values()) * self.seconds

    def _measure_whole(self, part: str, module: list[str]) -> None:
        self._measure(part, {"": self._task(part, "", module)}, 1)

    def _measure(self, part: str, tasks: dict[str, Task], width: int) -> None:
        """Run tasks that print JSON, and keep it under their keys. The key "" is the part."""

        def ended(task: Task) -> None:
            if task.status == "ok":
                try:
                    figures = json.loads(task.output.read_bytes())
                except ValueError:
                    task.status = "printed no JSON"
                else:
                    key = next(key for key in tasks if tasks[key] is task)
                    timed = {key: figures | {"seconds": task.seconds}}
                    self.figures[part] |= timed if key else figures
                    task.output.unlink()
            if part != "machine":
                self._ended(task)

        run(tasks.values(), width, self._deadline(part), ended)

    def _ended(self, task: Task) -> None:
        print(f"[{time.monotonic() - self._began:3.0f} s] {task.name}: {task.status}", flush=True)
        self.write()


def main(
    words: Sequence[str] | None = None,
    formats: Sequence[str] = FORMATS,
    setups: Sequence[str] = SETUPS,
    large: Sequence[str] = LARGE,
    offloaded: Sequence[str] = OFFLOADED,
) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_report", description=__doc__)
    parser.add_argument("tests", nargs="+", metavar="FILE", help="the test files")
    default = os.environ.get("OUT") or time.strftime("build/gpu-report/%Y-%m-%d-%H%M%S")
    parser.add_argument("--results", type=Path, default=default, metavar="FOLDER")
    parser.add_argument("--seconds", type=int, default=570, help="the deadline of the whole")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--only", choices=list(_SHARES)[1:], action="append", metavar="PART")
    args = parser.parse_args(words)
    parts = args.only or list(_SHARES)
    if args.seconds < 1:
        parser.error("--seconds must be 1 or more.")
    folder = args.results.resolve()
    if any((folder / name).exists() for name in ("report.json", "tests.jsonl")):
        parser.error(f"{folder} holds a report already. Name another folder.")
    try:
        report = Report(folder, args.device, args.seconds, parts)
    except OSError as error:
        parser.error(f"{folder} cannot be written: {error.strerror}.")
    report.describe_machine()
    if not report.figures["machine"]:
        task = report.tasks[0]
        cause = task.log.read_text(errors="replace").strip().rpartition("\n")[2] or task.status
        parser.exit(2, f"error: the device could not be used: {cause}\n")
    report.write()
    work = {
        "first_steps": lambda: report.take_first_steps(formats),
        "tests": lambda: report.test(args.tests),
        "steps": lambda: report.time_steps(formats),
        "peers": report.time_peers,
        "trainers": report.time_trainers,
        "peaks": lambda: report.train(setups),
        "one_card": lambda: report.train_large("one_card", "large", large),
        "gradients": lambda: report.train_large("gradients", "gradients", [""]),
        "offload": lambda: report.train_large("offload", "large", offloaded),
    }
    try:
        for part in (part for part in work if part in parts):
            work[part]()
    finally:
        report.write()
        print(f"The report is in {folder}. Send us the whole folder.")
    return 0 if report.sound else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Or the children would live on.
    with suppress(KeyboardInterrupt):
        sys.exit(main())
    sys.exit(1)
