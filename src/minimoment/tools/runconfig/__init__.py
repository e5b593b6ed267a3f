"""From a user's files and flags to one description of a run, in a straight line:

    read.py      finds a file and returns its text
    parse/       turns JSON, YAML, shell and flags into keys and values, each with its line
    translate/   tells whose keys they are, and what they mean
    merge/       decides each setting once, from flags, files and defaults, into a `Setup`
    spelling/    goes the other way, from a change of settings to edits of the user's files

A stage imports only the stages before it. They all consult `frameworks/`, which has one file for
each training framework's keys and defaults: to support another, add a file there. `unread.py` names
those that are refused. The other modules hold the types that pass along the line. Nothing imports a
framework, and nothing read is ever run.
"""

from minimoment.tools.runconfig.config_edits import Edit, spell
from minimoment.tools.runconfig.merge.setup import Setup, read_setup
from minimoment.tools.runconfig.origins import NotUnderstood, Origin, Sourced
from minimoment.tools.runconfig.parse.flags import split_words
from minimoment.tools.runconfig.translate.deepspeed import DeepSpeedConfig

__all__ = [
    "DeepSpeedConfig",
    "Edit",
    "NotUnderstood",
    "Origin",
    "Setup",
    "Sourced",
    "read_setup",
    "spell",
    "split_words",
]
