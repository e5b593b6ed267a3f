"""JSON and YAML text as plain data, with the line of every key and within fixed limits."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from minimoment.core.errors import InputError
from minimoment.tools.runconfig.arguments import Unknown
from minimoment.tools.runconfig.origins import Origin, Sourced, brief, within
from minimoment.tools.runconfig.read import locate, read_file
from minimoment.tools.text import line_at

DEEPEST = 32
MOST_ALIASES = 100
MOST_VALUES = 100_000

Keys = tuple[str, ...]

_JSON_TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*"?|[{}\[\]:\n]')
_SCIENTIFIC = re.compile(r"^[-+]?(?:\d[\d_]*(?:\.\d*)?|\.\d+)[eE][-+]?\d+$")


@dataclass
class Document:
    """`holder` is the argument whose value it is, if it has no file of its own."""

    file: str
    values: dict[str, Any] = field(default_factory=dict)
    lines: dict[Keys, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    holder: Origin | None = None
    syntax: str = "yaml"

    def origin(self, *keys: str) -> Origin:
        if self.holder:
            return within(self.holder, ".".join(keys)) if keys else self.holder
        return Origin("file", ".".join(keys), self.file, self.lines.get(keys, 0))

    def entries(self, *section: str) -> dict[str, Sourced]:
        """The entries of the top level, or of one section."""
        held: Any = self.values
        for key in section:
            held = held.get(key) or {}
            if not isinstance(held, dict):
                raise self.origin(*section).error(f"must be a section of keys, not {brief(held)}.")
        return {key: Sourced(value, self.origin(*section, key)) for key, value in held.items()}

    def _mark(self, keys: Keys, line: int) -> None:
        if keys in self.lines and len(self.notes) < 20:
            self.notes.append(
                f"{self.file} sets {'.'.join(keys)} on line {self.lines[keys]} and again on line "
                f"{line}. The last was used."
            )
        self.lines[keys] = line


def read_section(reference: Sourced) -> Document | None:
    """The config that an argument holds, spells out as JSON or names. None if it is not found."""
    origin, value = reference.origin, reference.value
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = parse_json(value, str(origin)).values
    if isinstance(value, dict):
        return Document(
            origin.file, value, dict.fromkeys(_paths(value), origin.line), holder=origin
        )
    if not isinstance(value, str | Unknown):
        raise origin.error(f"must be the path of a config file, not {brief(value)}.")
    file = locate(reference)
    if file is None:
        return None
    text = read_file(file)
    return (parse_yaml if syntax_of(text, file) == "yaml" else parse_json)(text, file)


def _paths(held: dict[str, Any]) -> Iterator[Keys]:
    for key, value in held.items():
        yield (key,)
        yield from ((key, *path) for path in _paths(value)) if isinstance(value, dict) else ()


def syntax_of(text: str, file: str) -> str:
    """JSON, YAML or a script, by the first line that is not a comment."""
    lines = (line.strip() for line in text.split("\n"))
    first = next((line for line in lines if line and not line.startswith(("#", "//"))), "")
    if not first:
        raise InputError(f"{file} is empty, or holds only comments.")
    ending = os.path.splitext(file)[1].lower()
    if text.startswith("#!"):
        return "script"
    if first.startswith(("{", "/*")):
        return "yaml" if ending in (".yaml", ".yml") else "json"
    if re.match(r"""---|%YAML|- |["']?[\w.-]+["']?\s*(:(\s|$)|：)""", first):
        return "json" if ending == ".json" and first.startswith('"') else "yaml"
    if re.search(r"(^|\s)--\w", text):
        return "script"
    return {".json": "json", ".yaml": "yaml", ".yml": "yaml"}.get(ending, "script")


def parse_json(text: str, file: str) -> Document:
    document = Document(file, syntax="json")
    _check_pasting(text, file)
    _find_json_keys(text, document)
    try:
        parsed = json.loads(text)
    except json.JSONDecodeError as error:
        line, problem = _explain_json(text, error)
        raise InputError(f"{file}, line {line}: {problem}") from None
    except ValueError:
        raise InputError(f"{file} holds a number with thousands of digits.") from None
    return _holding(document, parsed)


def _find_json_keys(text: str, document: Document) -> None:
    """Record the keys' lines. This runs first, because Python's parser has no nesting limit."""
    path: list[str] = []
    line, last = 1, ""
    for found in _JSON_TOKEN.finditer(text):
        token = found[0]
        if token == "\n":
            line += 1
        elif token in "{[":
            path.append("")
            _check_depth(len(path), document.file, line)
        elif token in "}]":
            del path[-1:]
        elif token != ":":
            last = token[1:-1]
        elif path:
            path[-1] = last
            if "" not in path:
                document._mark(tuple(path), line)


def _explain_json(text: str, error: json.JSONDecodeError) -> tuple[int, str]:
    before, rest = text[: error.pos].rstrip(), text[error.pos :]
    strict = "which JSON does not allow and the Trainer would reject. Remove it."
    if rest.startswith(("//", "/*", "#")):
        return error.lineno, f"this is a comment, {strict}"
    if re.match(r",\s*[}\]]", rest):
        return error.lineno, f"this is a trailing comma, {strict}"
    if before.endswith(",") and rest.startswith(("}", "]")):
        return line_at(text, len(before)), f"this is a trailing comma, {strict}"
    if found := re.match(r"(True|False|None)\b", rest):
        spelt = {"True": "true", "False": "false", "None": "null"}[found[1]]
        return error.lineno, f"JSON spells {found[1]} as {spelt}."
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
    _check_pasting(text, file)
    try:
        _check_yaml_limits(text, file)
        loader = _Loader(text)
        root = loader.get_single_node()
        return _holding(document, _plain(loader, root, (), document) if root else None)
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
    began = error.context_mark and re.search("simple key|quoted scalar", error.context or "")
    mark = error.context_mark if began else error.problem_mark
    lines = text.split("\n")
    row = min(mark.line, len(lines) - 1) if mark else 0
    hint = ""
    if "nesting depth" in str(error.problem):  # libyaml looks ahead, and has a limit of its own
        _check_depth(DEEPEST + 1, file, row + 1)
    elif re.match(r" *\t", lines[row]):
        hint = " Indent with spaces, not tabs."
    elif re.match(r"\s*\w+(：|:\S)", lines[row]):
        hint = " A key ends with an ASCII colon and a space."
    return f"{file}, line {row + 1}: this is not valid YAML: {error.problem}.{hint}"


def _check_yaml_limits(text: str, file: str) -> None:
    """Count on the stream of events, before anything is built or expanded."""
    opened: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    count = aliases = 0
    for event in yaml.parse(text, Loader=_Loader):
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                raise InputError(f"{file}, line {line}: the alias *{event.anchor} contains itself.")
            aliases += 1
            count += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            count += 1
            _check_depth(len(opened), file, line)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = count - before
        elif isinstance(event, yaml.ScalarEvent):
            count += 1
        if aliases > MOST_ALIASES or count > MOST_VALUES:
            raise InputError(
                f"{file}, line {line}: this passes the limit of {MOST_ALIASES} aliases, or of "
                f"{MOST_VALUES:,} values with the aliases expanded. Write the values out."
            )


def _plain(loader: Any, node: Any, keys: Keys, document: Document) -> Any:
    line = node.start_mark.line + 1
    _check_depth(len(keys), document.file, line)
    if not re.fullmatch(r"tag:yaml\.org,2002:\w+", node.tag):
        raise InputError(
            f"{document.file}, line {line}: the tag {brief(node.tag)} asks for code to be run. "
            "Write a plain value."
        )
    if isinstance(node, yaml.SequenceNode):
        return [_plain(loader, item, (*keys, ""), document) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        merges = any(key.tag.endswith(":merge") for key, _ in node.value)
        loader.flatten_mapping(node)
        held = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{document.file}, line {line}: a key must be a plain name.")
            path = (*keys, key.value)
            if merges or key.value not in held:
                document.lines.pop(path, None)
            document._mark(path, key.start_mark.line + 1)
            held[key.value] = _plain(loader, value, path, document)
        return held
    if node.tag in _SCALAR_TAGS and len(node.value) < 100:
        try:
            return loader.yaml_constructors[node.tag](loader, node)
        except (ValueError, LookupError):
            pass  # Such as `!!int many`. It stays text, and is refused if a number is needed.
    return node.value


def _check_pasting(text: str, file: str) -> None:
    """Name what comes along from a web page. YAML would take a wide space as part of a key."""
    if found := re.search(r"(?m)^```|^ *(?:\w+:)?([\u00a0\u3000])[^\S\n]*[^\s#]", text):
        place = f"{file}, line {line_at(text, found.start())}"
        if not found[1]:
            raise InputError(f"{place}: this is a Markdown fence. Remove it and its partner.")
        raise InputError(f"{place}: U+{ord(found[1]):04X} only looks like a space. Retype it.")


def _check_depth(depth: int, file: str, line: int) -> None:
    if depth > DEEPEST:
        raise InputError(f"{file}, line {line}: this passes the limit of {DEEPEST} nested levels.")


def _holding(document: Document, parsed: Any) -> Document:
    if not isinstance(parsed, dict):
        raise InputError(f"{document.file}, line 1: expected keys and values, not {brief(parsed)}.")
    document.values = parsed
    return document
