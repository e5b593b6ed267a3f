"""Making edits in the text of a set-up's files, as their owner would."""

import json
import re
from pathlib import Path

import yaml

_REMOVE = re.compile(r'Remove (?:the ")?([\w.-]+)(?:" section)?\.')


def paste(edits):
    """From the last line up, so that each edit finds its line where it was."""
    for edit in sorted(edits, key=lambda edit: -edit.line):
        path = Path(edit.file)
        if edit.text.startswith("{"):
            path.write_text(edit.text)
            continue
        into = {".sh": _into_script, ".json": _into_json}.get(path.suffix, _into_yaml)
        path.write_text(into(path.read_text().rstrip(), edit) + "\n")


def _into_json(text, edit):
    held = section = json.loads(text)
    for key in filter(None, edit.under.split(".")):
        section = section[key]
    if edit.syntax == "words":
        del section[_REMOVE.fullmatch(edit.text)[1]]
    else:
        new = json.loads(f"{{{edit.text}}}")
        assert (new.keys() <= section.keys()) == bool(edit.line), edit
        section |= new
    return json.dumps(held)


def _into_yaml(text, edit):
    lines, node = text.split("\n"), yaml.compose(text)
    path = _REMOVE.fullmatch(edit.text)[1].split(".") if edit.syntax == "words" else None
    for name in path[:-1] if path else filter(None, edit.under.split(".")):
        (node,) = (value for key, value in node.value if key.value == name)
    indent = " " * node.start_mark.column
    new = [] if path else [indent + line for line in edit.text.split("\n")]
    keys = {key.value: (key, value) for key, value in node.value} if node.id == "mapping" else {}
    name = path[-1] if path else edit.text.partition(":")[0]
    assert (name in keys) == bool(edit.line), edit
    if edit.line:
        key, value = keys[name]
        assert key.start_mark.line + 1 == edit.line, edit
        while value.id != "scalar" and not value.flow_style:
            value = value.value[-1][1] if value.id == "mapping" else value.value[-1]
        lines[edit.line - 1 : value.end_mark.line + 1] = new
    else:
        lines[node.start_mark.line : node.start_mark.line] = new
    return "\n".join(lines)


def _into_script(text, edit):
    lines = text.split("\n")
    name = _REMOVE.fullmatch(edit.text)[1] if edit.syntax == "words" else edit.text.split()[0]
    new = edit.text * (edit.syntax != "words")
    if edit.line:
        value = r"""(?:'[^']*'|"[^"]*"|\$\(.*?\)+|(?!--)[^\s\\]+)"""
        old = rf"{name.split('=')[0]}=\S*" if edit.syntax == "env" else rf"{name}\b(?:[ =]{value})*"
        lines[edit.line - 1], found = re.subn(old, lambda _: new, lines[edit.line - 1], count=1)
        assert found, edit
        return "\n".join(lines)
    if edit.syntax == "env":
        return re.sub(r"^(?!#)", f"export {new}\n", text, count=1, flags=re.MULTILINE)
    assert not re.search(rf"^[^#\n]*{name}[ =]", text, re.MULTILINE), edit
    *_, last = re.finditer(r"^([^#\n]*\s)(?=--\w)", text, re.MULTILINE)
    return f"{text[: last.end()]}{new} {text[last.end() :]}"
