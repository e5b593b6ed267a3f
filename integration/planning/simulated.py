"""Print each plan's peaks beside those of a run on the simulated GPU, as two Markdown tables."""

from tests.simulation import gpu


def main():
    gpu.install("sm_90")
    from integration.planning.measured import print_table
    from tests.tools.plan.cases import SIMULATED
    from tests.tools.plan.simulated import measure_simulated

    results = [measure_simulated(case) for case in SIMULATED]
    for figure in "peak", "host":
        print(f"\n{figure}:")
        print_table(SIMULATED, results, figure)


if __name__ == "__main__":
    main()
