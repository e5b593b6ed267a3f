"""Print each plan's peak beside that of a real run on the CPU, as a Markdown table."""

import sys
from contextlib import redirect_stdout

from tests.tools.plan.cases import ALONE_LAYERWISE, ONE_PROCESS, RANKS
from tests.tools.plan.measure import measure, measure_on_ranks


def print_table(cases, results, figure="peak"):
    print("| Model | Ranks | Set-up | Peak in | Measured, MiB | Error |")
    print("|---|--:|---|---|--:|--:|")
    worst = 0
    for case, result in zip(cases, results, strict=True):
        planned, measured = result["planned"][figure], result["measured"][figure]
        worst = max(worst, abs(planned / measured - 1))
        print(
            f"| {case.model} | {result['ranks']} | {case.label} | {result['phase']} "
            f"| {measured / 2**20:.2f} | {planned / measured - 1:+.1%} |"
        )
    if worst > 0.05:
        sys.exit("A plan is more than 5% off.")


def main():
    alone = ONE_PROCESS + ALONE_LAYERWISE
    with redirect_stdout(sys.stderr):
        results = [measure(case) for case in alone] + measure_on_ranks(RANKS)
    print_table(alone + RANKS, results)


if __name__ == "__main__":
    main()
