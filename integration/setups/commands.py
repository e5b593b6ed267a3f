"""The commands of a script as bash itself expands them.

The shell is a restricted one with no PATH, so it can start no program and write no file. Each
command that it does not find reports its words and its environment instead.
"""

import os
import re
import shutil
import subprocess
from typing import NamedTuple

_PRELUDE = r"""
command_not_found_handle() {
  if [[ $1 == expr ]]; then shift; echo $(($*)); return; fi
  local name
  { printf '%s\0' "$@"; printf '\1'
    for name in $(compgen -e); do printf '%s=%s\0' "$name" "${!name}"; done; printf '\2'
  } >&3
}
enable -n kill source .
exec 3>&1 >/dev/null; set -r
"""


class Command(NamedTuple):
    words: list[str]
    environment: dict[str, str]


def commands_of(script: str, name: str) -> list[Command]:
    script = re.sub(r"> */dev/null( 2>&1)?", "", script)  # A restricted shell refuses these.
    script = re.sub(r"<[\w-]+>", "1", script)  # A placeholder
    # A restricted shell has no cd, so the script's own folder is filled in.
    script = re.sub(r'\$\(cd "\$\(dirname .*pwd\)', os.path.dirname(name), script)
    shell = [shutil.which("bash") or "bash", "--norc", "-c", _PRELUDE + script]
    process = subprocess.run(
        shell, env={"PATH": os.devnull}, input="", capture_output=True, text=True, timeout=20
    )
    commands = []
    for record in process.stdout.split("\2")[:-1]:
        words, variables = (part.split("\0")[:-1] for part in record.split("\1"))
        environment = dict(variable.split("=", 1) for variable in variables)
        commands.append(
            Command(words, {key: value for key, value in environment.items() if key != "PATH"})
        )
    return commands
