"""The list of rules in the manual. `python -m tests.tools.doctor.listing FILE` renews it."""

import re
import sys
from importlib import import_module
from itertools import groupby
from pathlib import Path

from minimoment.tools.doctor.rules import RULES

_START, _END = "<!-- The list of rules is generated. -->\n", "<!-- End of the list. -->\n"


def with_current_rules(page: str) -> str:
    lines = []
    for module, rules in groupby(RULES.values(), key=lambda rule: rule.check.__module__):
        title = str(import_module(module).__doc__).splitlines()[0].rstrip(".")
        lines += ["", f"### {title}", "", "| Rule | What goes wrong | Fix | Evidence |"]
        lines.append("|---|---|---|---|")
        for rule in rules:
            links = ", ".join(f"[{_label(link)}]({link})" for link in rule.evidence)
            lines.append(f"| `{rule.id}` | {rule.summary} | {rule.fix} | {links} |")
    before, after = page.split(_START)[0], page.split(_END)[1]
    return before + _START + "\n".join(lines) + "\n\n" + _END + after


def _label(link: str) -> str:
    found = re.fullmatch(r"https://github.com/[^/]+/([^/]+)/(issues|blob)/(?:.*/)?([^/]+)", link)
    return link if not found else f"{found[1]}{'#' if found[2] == 'issues' else ' '}{found[3]}"


if __name__ == "__main__":
    _page = Path(sys.argv[1])
    _page.write_text(with_current_rules(_page.read_text(encoding="utf-8")), encoding="utf-8")
