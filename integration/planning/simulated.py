"""Print each plan's figures beside those of a run on the simulated GPU, as Markdown tables."""

from tests.simulation import gpu


def main():
    gpu.install("sm_90")
    from integration.planning.measured import print_table
    from tests.tools.plan.cases import SIMULATED, SIMULATED_OFFLOAD
    from tests.tools.plan.simulated import measure_simulated

    for mode, cases in {"layerwise": SIMULATED, "offload": SIMULATED_OFFLOAD}.items():
        results = [measure_simulated(case) for case in cases]
        for figure in results[0]["measured"]:
            print(f"\n{mode}, {figure}:")
            print_table(cases, results, figure)


if __name__ == "__main__":
    main()
