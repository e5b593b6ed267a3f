"""Rewrite a table of docs/one-card.md: the largest model that each card and host can train."""

import re
import tempfile
from pathlib import Path

from tests.tools.plan.cases import plan_of
from tests.tools.plan.known import known_model

PAGE = Path(__file__).parents[3] / "docs/one-card.md"
OPTIM_ARGS = "offload=true,momentum=false,master_bits=20,clip=predicted"
FLAGS = (
    "--seq_len 2048 --batch_size 1 --gradient_accumulation_steps 8 --bf16 --optim adamw_factored "
    f"--optim_args {OPTIM_ARGS}"
)
MODELS = ("Llama-3.2-1B", "Llama-3.2-3B", "Llama-3-8B", "Qwen2.5-14B", "Qwen2.5-32B", "Qwen2-72B")
#: The GiB that a process can have of each card.
CARDS = {"6 GB": 5.5, "8 GB": 7.5, "12 GB": 11.5, "16 GB": 15.5, "24 GB": 23.5}
HOSTS = (16, 32, 64, 128, 256)
#: The GiB of each host that are left to the system.
SYSTEM = 4


def largest(plans, card, host):
    fitting = [
        name
        for name, plan in plans.items()
        if plan.needed <= CARDS[card] * 2**30 and plan.host_needed <= (host - SYSTEM) * 2**30
    ]
    return max(fitting, key=lambda name: plans[name].parameters, default="none")


def main():
    with tempfile.TemporaryDirectory() as folder:
        plans = {name: plan_of("--model", known_model(folder, name), FLAGS) for name in MODELS}
    rows = [["Card", *(f"Host of {host} GB" for host in HOSTS)], ["---"] * (1 + len(HOSTS))]
    rows += [[card, *(largest(plans, card, host) for host in HOSTS)] for card in CARDS]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    PAGE.write_text(re.sub(r"(?m)^\| Card .*\n(\|.*\n)+", table, PAGE.read_text("utf-8")), "utf-8")
    print(table)


if __name__ == "__main__":
    main()
