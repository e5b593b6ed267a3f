"""The entry point of stage 2: parses a text as JSON, YAML or a shell script."""

from collections.abc import Collection

from minimoment.tools.runconfig.parse.documents import Document, parse_json, parse_yaml, syntax_of
from minimoment.tools.runconfig.parse.shell import Script, parse_script
from minimoment.tools.runconfig.read import COMMAND_LINE, InputText


def parse_input(source: InputText, recorded_variables: Collection[str]) -> Document | Script:
    """Parse one text. For a script, the values of `recorded_variables` are recorded too."""
    file, text, crlf = source
    syntax = "script" if file == COMMAND_LINE else syntax_of(text, file)
    if syntax == "json":
        return parse_json(text, file)
    if syntax == "yaml":
        return parse_yaml(text, file)
    return parse_script(text, file, recorded_variables, crlf=crlf)
