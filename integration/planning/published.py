"""Print plans beside other people's GPU measurements, as Markdown tables."""

import sys
import tempfile

from tests.tools.plan.published import peak, process, qwen_rows, rows


def print_table(table, folder):
    """Return how many of its plans are within 10%."""
    print("| Source | Model | Figure | Published | Planned | Error | Tensors alone |")
    print("|---|---|---|--:|--:|--:|--:|")
    errors = []
    for row in table:
        planned = row.planned(folder)
        errors.append(planned / row.figure - 1)
        alone = f"{row.planned(folder, peak) / row.figure - 1:+.1%}" if row.read is process else ""
        print(
            f"| {row.source} | {row.model} | {row.label} | {row.figure:g} {row.unit[0]} "
            f"| {planned:.4g} | {errors[-1]:+.1%} | {alone} |"
        )
    near = sum(abs(error) <= 0.1 for error in errors)
    print(f"\n{near} of {len(errors)} are within 10%.\n")
    return near


def main():
    with tempfile.TemporaryDirectory() as folder:
        near = print_table(rows(), folder)
        print_table([*qwen_rows("Qwen-7B"), *qwen_rows("Qwen-1.8B")], folder)
    if near < 15:
        sys.exit("Fewer than 15 plans of the first table are within 10%.")


if __name__ == "__main__":
    main()
