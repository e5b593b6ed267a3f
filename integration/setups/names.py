"""Write the files in `runconfig/names/generated/` from the frameworks' own argument classes.

Run it as `make argument-names`, or as `python -m integration.setups.names PARSERS [NAME ...]`.
PARSERS is the folder in which `setups.mk` installs the frameworks. The command prints each name
that it adds or removes. An added name counts as leaving memory alone until it is listed in
`names/curated/`, so read what each one does before you commit it.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import yaml

from minimoment.tools.runconfig.vocabulary import NAMES_FOLDER, load_vocabulary

#: The folder under PARSERS that holds each framework. None is the project's own environment.
#: The Trainer comes first, because its names are taken out of the lists of those that inherit them.
ENVIRONMENTS = {
    "trainer": None,
    "deepspeed": None,
    "launcher": None,
    "trl": "trl",
    "llamafactory": "llamafactory",
    "llamafactory_v1": "llamafactory",
    "swift": "swift",
    "axolotl": "axolotl",
    "paddlenlp": "paddlenlp",
}
INHERIT_FROM_TRAINER = ("trl", "llamafactory", "swift", "paddlenlp")
HEADER = "# Written by `make argument-names`. Make changes in ../curated/, not here.\n"


def ask_framework(name, parsers):
    """Run `list_names.py` in a framework's environment, and return its answer."""
    environment = dict(os.environ)
    if ENVIRONMENTS[name]:
        environment["PYTHONPATH"] = str(parsers / ENVIRONMENTS[name])
    script = Path(__file__).parent / "parsers" / "list_names.py"
    return json.loads(subprocess.check_output([sys.executable, script, name], env=environment))


def file_contents(name, answer):
    if name == "deepspeed":
        return {"source": answer["source"], **answer["names"]}
    is_switch = answer["names"]
    inherited = set()
    if name in INHERIT_FROM_TRAINER:
        inherited = {*load_vocabulary("trainer"), *load_vocabulary("scripts")}
    names = sorted(is_switch.keys() - inherited)
    return {
        "source": answer["source"],
        "options": [name for name in names if not is_switch[name]],
        "switches": [name for name in names if is_switch[name]],
    }


def listed_names(contents, path=""):
    """Every name in a file's contents, as "list: name"."""
    names = set()
    for key, value in contents.items():
        if isinstance(value, dict):
            names |= listed_names(value, f"{path}{key}.")
        elif isinstance(value, list):
            names |= {f"{path}{key}: {name}" for name in value}
    return names


def main(parsers, *chosen):
    for name in chosen or ENVIRONMENTS:
        file = NAMES_FOLDER / "generated" / f"{name}.yaml"
        before = listed_names(yaml.safe_load(file.read_text())) if file.exists() else set()
        contents = file_contents(name, ask_framework(name, Path(parsers).resolve()))
        text = yaml.safe_dump(contents, default_flow_style=None, sort_keys=False, width=80)
        file.write_text(HEADER + text)
        after = listed_names(contents)
        print(f"{name}: {len(after)} names from {contents['source']}")
        for added in sorted(after - before):
            print(f"  + {added}")
        for removed in sorted(before - after):
            print(f"  - {removed}")


if __name__ == "__main__":
    main(*sys.argv[1:])
