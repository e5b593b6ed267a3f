"""Parses JSON and YAML into a `Document`: plain data, and the line number of every key.

Depth and size are limited, and a syntax error gets a message that says how to fix it.
"""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from minimoment.core.errors import InputError
from minimoment.tools.runconfig.arguments import Unknown
from minimoment.tools.runconfig.origins import Origin, Sourced, short_repr, within
from minimoment.tools.runconfig.read import locate, read_file
from minimoment.tools.text import line_at

MAX_DEPTH = 32
MAX_ALIASES = 100
MAX_VALUES = 100_000

#: The path to a nested key, such as ("bf16", "enabled").
Keys = tuple[str, ...]

_JSON_TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*"?|[{}\[\]:\n]')
_SCIENTIFIC = re.compile(r"^[-+]?(?:\d[\d_]*(?:\.\d*)?|\.\d+)[eE][-+]?\d+$")


@dataclass
class Document:
    """A parsed JSON or YAML config.

    Attributes:
        lines: The line on which each key stands.
        notes: Remarks for the user, about keys that are set twice.
        parent: If the config is the value of an argument and has no file of its own, the origin of
            that argument.
    """

    file: str
    values: dict[str, Any] = field(default_factory=dict)
    lines: dict[Keys, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    parent: Origin | None = None
    syntax: str = "yaml"

    def origin(self, *keys: str) -> Origin:
        if self.parent:
            return within(self.parent, ".".join(keys)) if keys else self.parent
        return Origin("file", ".".join(keys), self.file, self.lines.get(keys, 0))

    def entries(self, *section: str) -> dict[str, Sourced]:
        """The entries of the top level, or of one section."""
        content: Any = self.values
        for key in section:
            content = content.get(key) or {}
            if not isinstance(content, dict):
                problem = f"must be a section of keys, not {short_repr(content)}."
                raise self.origin(*section).error(problem)
        return {key: Sourced(value, self.origin(*section, key)) for key, value in content.items()}

    def record_line(self, keys: Keys, line: int) -> None:
        if keys in self.lines and len(self.notes) < 20:
            self.notes.append(
                f"{self.file} sets {'.'.join(keys)} on line {self.lines[keys]} and again on line "
                f"{line}. The last was used."
            )
        self.lines[keys] = line


def read_section(reference: Sourced) -> Document | None:
    """The config that an argument refers to, or None if it names a file that is not found.

    The argument's value can be a mapping, a string of JSON, or the path of a file.
    """
    origin, value = reference.origin, reference.value
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = parse_json(value, str(origin)).values
    if isinstance(value, dict):
        lines = dict.fromkeys(_key_paths(value), origin.line)
        return Document(origin.file, value, lines, parent=origin)
    if not isinstance(value, str | Unknown):
        raise origin.error(f"must be the path of a config file, not {short_repr(value)}.")
    file = locate(reference)
    if file is None:
        return None
    text = read_file(file)
    if syntax_of(text, file) == "yaml":
        return parse_yaml(text, file)
    return parse_json(text, file)


def _key_paths(mapping: dict[str, Any]) -> Iterator[Keys]:
    for key, value in mapping.items():
        yield (key,)
        if isinstance(value, dict):
            for path in _key_paths(value):
                yield (key, *path)


def syntax_of(text: str, file: str) -> str:
    """Tell "json", "yaml" or "script" from the first line that is not a comment."""
    lines = (line.strip() for line in text.split("\n"))
    first_line = next((line for line in lines if line and not line.startswith(("#", "//"))), "")
    if not first_line:
        raise InputError(f"{file} is empty, or holds only comments.")
    extension = os.path.splitext(file)[1].lower()
    if text.startswith("#!"):
        return "script"
    if first_line.startswith(("{", "/*")):
        return "yaml" if extension in (".yaml", ".yml") else "json"
    if re.match(r"""---|%YAML|- |["']?[\w.-]+["']?\s*(:(\s|$)|：)""", first_line):
        return "json" if extension == ".json" and first_line.startswith('"') else "yaml"
    if re.search(r"(^|\s)--\w", text):
        return "script"
    return {".json": "json", ".yaml": "yaml", ".yml": "yaml"}.get(extension, "script")


def parse_json(text: str, file: str) -> Document:
    document = Document(file, syntax="json")
    _check_copy_paste_damage(text, file)
    _find_json_keys(text, document)
    try:
        parsed = json.loads(text)
    except json.JSONDecodeError as error:
        line, problem = _explain_json(text, error)
        raise InputError(f"{file}, line {line}: {problem}") from None
    except ValueError:
        raise InputError(f"{file} holds a number with thousands of digits.") from None
    return _with_values(document, parsed)


def _find_json_keys(text: str, document: Document) -> None:
    """Record each key's line, and check the depth before `json.loads` can exhaust the stack."""
    path: list[str] = []
    line, last_string = 1, ""
    for match in _JSON_TOKEN.finditer(text):
        token = match[0]
        if token == "\n":
            line += 1
        elif token in "{[":
            path.append("")
            _check_depth(len(path), document.file, line)
        elif token in "}]":
            del path[-1:]
        elif token != ":":
            last_string = token[1:-1]
        elif path:
            path[-1] = last_string
            if "" not in path:
                document.record_line(tuple(path), line)


def _explain_json(text: str, error: json.JSONDecodeError) -> tuple[int, str]:
    """The line of a JSON syntax error, and a message that names the usual mistakes."""
    before, rest = text[: error.pos].rstrip(), text[error.pos :]
    advice = "which JSON does not allow and the Trainer would reject. Remove it."
    if rest.startswith(("//", "/*", "#")):
        return error.lineno, f"this is a comment, {advice}"
    if re.match(r",\s*[}\]]", rest):
        return error.lineno, f"this is a trailing comma, {advice}"
    if before.endswith(",") and rest.startswith(("}", "]")):
        return line_at(text, len(before)), f"this is a trailing comma, {advice}"
    if match := re.match(r"(True|False|None)\b", rest):
        correct = {"True": "true", "False": "false", "None": "null"}[match[1]]
        return error.lineno, f"JSON spells {match[1]} as {correct}."
    if rest.startswith(("'", "“", "”", "‘")):
        return error.lineno, f'JSON needs straight double quotes ("), not {rest[0]}.'
    if rest[:1] and not rest[0].isascii():
        return error.lineno, f"{rest[0]!r} (U+{ord(rest[0]):04X}) is not JSON. Retype it in ASCII."
    if not rest.strip():
        return line_at(text, len(before)), "the file ends before its last bracket is closed."
    return error.lineno, f"this is not valid JSON: {error.msg} (column {error.colno})."


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Reads 1e-5 as a number, as LLaMA-Factory does. YAML 1.1 would want 1.0e-5."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _SCIENTIFIC, list("-+.0123456789"))
_SCALAR_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("null", "bool", "int", "float")}


def parse_yaml(text: str, file: str) -> Document:
    document = Document(file)
    _check_copy_paste_damage(text, file)
    try:
        _check_yaml_limits(text, file)
        loader = _Loader(text)
        root = loader.get_single_node()
        return _with_values(document, _yaml_value(loader, root, (), document) if root else None)
    except yaml.MarkedYAMLError as error:
        raise InputError(_explain_yaml(text, file, error)) from None
    except yaml.reader.ReaderError as error:
        code = error.character if isinstance(error.character, int) else ord(error.character)
        line = line_at(text, max(text.find(chr(code)), 0))
        raise InputError(f"{file}, line {line}: YAML does not allow U+{code:04X}.") from None
    except UnicodeError:
        raise InputError(f"{file} holds an escape that is not valid Unicode.") from None


def _explain_yaml(text: str, file: str, error: Any) -> str:
    # A key without its colon, or a quote left open, is only noticed on a later line.
    started_earlier = error.context_mark and re.search(
        "simple key|quoted scalar", error.context or ""
    )
    mark = error.context_mark if started_earlier else error.problem_mark
    lines = text.split("\n")
    row = min(mark.line, len(lines) - 1) if mark else 0
    hint = ""
    if "nesting depth" in str(error.problem):  # libyaml looks ahead, and has a limit of its own
        _check_depth(MAX_DEPTH + 1, file, row + 1)
    elif re.match(r" *\t", lines[row]):
        hint = " Indent with spaces, not tabs."
    elif re.match(r"\s*\w+(：|:\S)", lines[row]):
        hint = " A key ends with an ASCII colon and a space."
    return f"{file}, line {row + 1}: this is not valid YAML: {error.problem}.{hint}"


def _check_yaml_limits(text: str, file: str) -> None:
    """Check the limits on the parser's events, before any value is built or any alias expanded."""
    open_collections: list[tuple[str | None, int]] = []
    anchor_sizes: dict[str | None, int] = {}
    count = aliases = 0
    for event in yaml.parse(text, Loader=_Loader):
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in open_collections):
                raise InputError(f"{file}, line {line}: the alias *{event.anchor} contains itself.")
            aliases += 1
            count += anchor_sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, count))
            count += 1
            _check_depth(len(open_collections), file, line)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, count_at_start = open_collections.pop()
            anchor_sizes[anchor] = count - count_at_start
        elif isinstance(event, yaml.ScalarEvent):
            count += 1
        if aliases > MAX_ALIASES or count > MAX_VALUES:
            raise InputError(
                f"{file}, line {line}: this passes the limit of {MAX_ALIASES} aliases, or of "
                f"{MAX_VALUES:,} values with the aliases expanded. Write the values out."
            )


def _yaml_value(loader: Any, node: Any, keys: Keys, document: Document) -> Any:
    """Turn a YAML node into lists, dicts and scalars, and record each key's line in `document`."""
    line = node.start_mark.line + 1
    _check_depth(len(keys), document.file, line)
    if not re.fullmatch(r"tag:yaml\.org,2002:\w+", node.tag):
        raise InputError(
            f"{document.file}, line {line}: the tag {short_repr(node.tag)} asks for code to be "
            "run. Write a plain value."
        )
    if isinstance(node, yaml.SequenceNode):
        return [_yaml_value(loader, item, (*keys, ""), document) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        has_merge_key = any(key.tag.endswith(":merge") for key, _ in node.value)
        loader.flatten_mapping(node)
        mapping = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{document.file}, line {line}: a key must be a plain name.")
            path = (*keys, key.value)
            if has_merge_key or key.value not in mapping:
                document.lines.pop(path, None)
            document.record_line(path, key.start_mark.line + 1)
            mapping[key.value] = _yaml_value(loader, value, path, document)
        return mapping
    if node.tag in _SCALAR_TAGS and len(node.value) < 100:
        try:
            return loader.yaml_constructors[node.tag](loader, node)
        except (ValueError, LookupError):
            pass  # Such as `!!int many`. It stays text, and is refused if a number is needed.
    return node.value


def _check_copy_paste_damage(text: str, file: str) -> None:
    """Refuse the Markdown fences and Unicode spaces that get copied from a web page.

    YAML would otherwise take such a space as part of a key, with no error.
    """
    match = re.search(r"(?m)^```|^ *(?:\w+:)?([\u00a0\u3000])[^\S\n]*[^\s#]", text)
    if not match:
        return
    place = f"{file}, line {line_at(text, match.start())}"
    space = match[1]
    if space:
        raise InputError(f"{place}: U+{ord(space):04X} only looks like a space. Retype it.")
    raise InputError(f"{place}: this is a Markdown fence. Remove it and its partner.")


def _check_depth(depth: int, file: str, line: int) -> None:
    if depth > MAX_DEPTH:
        raise InputError(
            f"{file}, line {line}: this passes the limit of {MAX_DEPTH} nested levels."
        )


def _with_values(document: Document, parsed: Any) -> Document:
    if not isinstance(parsed, dict):
        raise InputError(
            f"{document.file}, line 1: expected keys and values, not {short_repr(parsed)}."
        )
    document.values = parsed
    return document
