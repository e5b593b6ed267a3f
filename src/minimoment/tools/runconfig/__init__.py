"""Turns a user's config files, launch scripts and flags into a `Setup`: one description of a run.

`plan`, `diff`, `doctor` and `verify` start here, and `report` uses it too. Read `setup.py` first:
`read_setup` calls the five stages in order, and each takes the data that the one before returned.

    1. read.py      paths                -> `InputText`: the text of each file
    2. parse/       `InputText`          -> `Document` (JSON, YAML) or `Script` (shell)
    3. identify/    `Document`, `Script` -> `Sources`: what each file is, and whose keys it holds
    4. translate/   `Sources`            -> `Translation`: the keys as their framework reads them
    5. merge/       `Translation`        -> `Resolution`: a value and an origin for every setting

A file that names another file, as a recipe names its DeepSpeed JSON, has stages 1 and 2 run on that
file too. So does a command's Python script, whose constants are handled by each `program.py`.
A stage imports only earlier ones, and stages 1 and 2 know no training framework.

The later stages look frameworks up in `frameworks/`, which has one module for each, and in
`names/`, whose data files list their argument names. `config_edits/` goes the other way, from a
change of settings to edits of the user's files. `backward.py` and `hardware.py` answer questions
about finished settings. The other modules define the types that the stages share: `origins.py`,
`values.py`, `arguments.py`, `vocabulary.py` and `settings.py`.

An `ArgumentLayer` is the arguments of one file or one set of flags. A later one overrides.

No module here imports a training framework, and nothing that is read is ever run.
"""

from minimoment.tools.runconfig.config_edits import Edit, edits_for_flags
from minimoment.tools.runconfig.identify.flags import split_words
from minimoment.tools.runconfig.origins import NotUnderstood, Origin, Sourced
from minimoment.tools.runconfig.setup import Setup, read_setup
from minimoment.tools.runconfig.translate.deepspeed import DeepSpeedConfig

__all__ = [
    "DeepSpeedConfig",
    "Edit",
    "NotUnderstood",
    "Origin",
    "Setup",
    "Sourced",
    "edits_for_flags",
    "read_setup",
    "split_words",
]
