"""Many set-ups in one launch of real ranks."""

import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path

from tests.ranks import launch


def run_cases(cases, folder):
    """Each case is a list of words, and the name of a fault or None. Returns their reports."""
    (folder / "cases.json").write_text(json.dumps(cases))
    launch(2, "-m", __name__, folder)
    return json.loads((folder / "reports.json").read_text())


def main(folder):
    from minimoment.tools.runconfig import read_setup, split_words
    from minimoment.tools.verify.prepare import prepare
    from minimoment.tools.verify.rank import start

    start(None, 600, use_cpu=True)
    from minimoment.tools.verify.measure import measure
    from tests.tools.verify import faults

    reports = []
    for words, fault in json.loads((folder / "cases.json").read_text()):
        print("case:", *words, fault, flush=True)
        with getattr(faults, fault)() if fault else nullcontext():
            reports.append(measure(prepare(read_setup(*split_words(words)))))
    if os.environ["RANK"] == "0":
        (folder / "reports.json").write_text(json.dumps(reports))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
