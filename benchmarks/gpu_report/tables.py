"""The report as Markdown."""

from collections import Counter, defaultdict
from typing import Any

from benchmarks.markdown import table
from benchmarks.performance import speed, trainers

Record = dict[str, Any]
_OUTCOMES = ("passed", "failed", "skipped", "unfinished", "not run")
_MOST_NAMED = 40


def markdown(report: Record) -> str:
    parts = ["# GPU report", "\n".join(f"- {k}: {v}" for k, v in report["machine"].items())]
    for key, (title, as_table) in _SECTIONS.items():
        if report[key]:
            parts += [f"## {title}", as_table(report[key])]
    rows = [
        [f"`{task['name']}`", task["status"], f"`{task['log']}`", f"{task['seconds']:.0f}"]
        for task in report["tasks"]
        if task["status"] != "ok"
    ]
    if rows:
        parts += ["## Without a result", table(["Part", "Status", "Log", "Seconds"], rows, 3)]
    return "\n\n".join(parts) + "\n"


def _first_steps(reports: Record) -> str:
    rows = (
        [
            f"`{flags}`",
            ", ".join(result["backend"] for result in report["results"][1:]),
            f"{report['seconds']:.0f}",
        ]
        for flags, report in reports.items()
    )
    return table(["`minimoment bench`", "Back ends", "Seconds"], rows, 2)


def steps_tables(reports: Record) -> str:
    """The Adams in each format, and then Muon, which has torch's Muon to beat."""
    tables = [speed.steps_table({k: each for k, each in reports.items() if "muon" not in k})]
    for results in (each["results"] for flags, each in reports.items() if "muon" in flags):
        theirs, ours = (1e3 * each["step_seconds"] for each in results[1:])
        row = [f"{theirs:.0f}", f"{ours:.0f}", f"{theirs / ours:.2f}x"]
        tables.append(table(["torch's Muon, ms", "`Muon`, ms", "Speed"], [row], 0))
    return "\n\n".join(tables)


def _steps(reports: Record) -> str:
    first = next(iter(reports.values()))
    slow = (
        f"\n\n**`{flags}` ran on the `portable` back end.**"
        for flags, report in reports.items()
        if any("portable" in result["backend"] for result in report["results"])
    )
    return (
        f"{steps_tables(reports)}\n\nEach cell has the speed over torch's fused AdamW, and "
        f"the share of the {first['bandwidth']['bytes_per_second'] / 1e9:.0f} GB/s of one "
        f"{first['bandwidth']['operation']}. The first row has "
        f"{first['settings']['parameters']:,} parameters.{''.join(slow)}"
    )


def peaks_table(runs: Record) -> str:
    def mib(size: int | None) -> str:
        return "-" if size is None else f"{size / 2**20:,.2f}"

    rows = (
        [
            *(f"`{flags}`", run["backend"], run["phase"]),
            *(mib(run[f"{kind}_bytes"]) for kind in ("reserved", "measured", "planned")),
            f"{run['planned_bytes'] / run['measured_bytes'] - 1:+.1%}",
        ]
        for flags, run in runs.items()
    )
    header = ["Set-up", "Back end", "Peak in", "Reserved, MiB", "Measured, MiB", "Planned, MiB"]
    return table([*header, "Error"], rows, 3)


def _gradients(runs: Record) -> str:
    errors = runs["errors"]
    rows = ([mode, ", ".join(f"{each:.1e}" for each in steps)] for mode, steps in errors.items())
    return table(["Mode", "The largest relative error in each step"], rows, 2)


def large_table(runs: Record) -> str:
    sizes = ("measured_bytes", "planned_bytes", "peak_rss_bytes", "planned_host_bytes")
    rows = (
        [
            f"`{flags}`",
            f"{run['tokens_per_second']:,.0f}",
            *(f"{run[key] / 2**30:.2f}" if run[key] else "-" for key in sizes),
        ]
        for flags, run in runs.items()
    )
    return table(["Run", "Tokens a second", "GPU, GiB", "planned", "Host, GiB", "planned"], rows)


def _tests(outcomes: dict[str, str]) -> str:
    files: dict[str, Counter[str]] = defaultdict(Counter)
    for test, outcome in outcomes.items():
        files[test.partition("::")[0]][outcome] += 1
    rows = (
        [f"`{file}`", *(str(files[file][each]) for each in _OUTCOMES)] for file in sorted(files)
    )
    bad = [f"- {o}: `{test}`" for test, o in outcomes.items() if o in ("failed", "unfinished")]
    named = [*bad[:_MOST_NAMED], "", "`tests.jsonl` has them all, with the causes."] if bad else []
    return "\n".join([table(["File", *_OUTCOMES], rows), "", *named]).strip()


_SECTIONS = {
    "first_steps": ("The first step", _first_steps),
    "steps": ("The step", _steps),
    "trainers": ("Clip and step in trainers", trainers.as_table),
    "peaks": ("Trainer runs against their plans", peaks_table),
    "one_card": ("Llama-3-8B's shape on one card", large_table),
    "gradients": ("Offload's gradients against the ordinary step's", _gradients),
    "offload": ("Offload", large_table),
    "tests": ("Tests", _tests),
    "peers": ("Other optimizers", speed.peers_table),
}
