"""Print each plan's peak beside that of a real run on the CPU, as a Markdown table."""

import sys
from contextlib import redirect_stdout

from tests.planner.cases import ONE_PROCESS, RANKS
from tests.planner.measure import measure, measure_on_ranks


def main():
    with redirect_stdout(sys.stderr):
        results = [measure(case) for case in ONE_PROCESS] + measure_on_ranks(RANKS)
    print("| Model | Ranks | Set-up | Peak in | Measured, MiB | Error |")
    print("|---|--:|---|---|--:|--:|")
    for case, result in zip(ONE_PROCESS + RANKS, results, strict=True):
        planned, measured = result["planned"]["peak"], result["measured"]["peak"]
        print(
            f"| {case.model} | {1 + (case in RANKS)} | {case.label} | {result['phase']} "
            f"| {measured / 2**20:.2f} | {planned / measured - 1:+.1%} |"
        )


if __name__ == "__main__":
    main()
