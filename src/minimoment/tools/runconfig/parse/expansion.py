"""Holds a script's variables, and expands them in its words as bash would. `shell.py` calls it.

A value that only running the script would tell (`$1`, `$(nproc)`, the environment) stays as it was
written, between two `UNKNOWN` characters. A word that depends on an undecided condition ends in a
marker character, `DOUBTFUL` or `OPTIONAL`, which travels with the text wherever it is copied.
"""

from __future__ import annotations

import ast
import operator
import re
from collections import ChainMap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from minimoment.tools.runconfig.parse.grammar import (
    ATOMS,
    EXPANSIONS,
    UNKNOWN,
    Syntax,
    is_redirection,
    tokens,
)

if TYPE_CHECKING:
    from tree_sitter import Node

# The two markers are lone surrogates, which decoded text cannot contain.
#: Ends a word that may have another value when the script runs.
DOUBTFUL = "\ud800"
#: Ends a word that may not be there at all when the script runs.
OPTIONAL = "\ud801"
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
MAX_DEPTH = 32

_MAX_EXPANDED_SIZE = 4_000_000
_ARITHMETIC = re.compile(
    r"\$\(\((.*)\)\)|\$\[(.*)\]|(?:\$\(|`) *(?:expr (.*)|echo (.*)\| *bc *)[)`]"
)
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_OPERATORS |= {ast.Div: operator.floordiv, ast.Mod: operator.mod}


class Word(NamedTuple):
    """One word of a command. `unmarked` moves its marker, if any, from `text` to `marker`."""

    text: str
    line: int = 0
    marker: str = ""

    def unmarked(self) -> Word:
        marker = next((mark for mark in (OPTIONAL, DOUBTFUL) if mark in self.text), "")
        return Word(self.text.replace(DOUBTFUL, "").replace(OPTIONAL, ""), self.line, marker)

    @property
    def certain(self) -> bool:
        return not re.search(f"[{UNKNOWN}{DOUBTFUL}{OPTIONAL}]", self.text)


#: A variable's value: the items of an array, or a single word.
Value = tuple[Word, ...]


class Variables:
    """The variables of a script, in nested scopes. "@" holds a function's arguments."""

    def __init__(self, given: dict[str, Value]) -> None:
        self.scopes = ChainMap(given)
        self._expanded_size = 0

    def text(self, name: str) -> str | None:
        """A variable's value as one string, or None if it is not set."""
        is_positional = name.isdecimal() and name != "0"
        if is_positional and "@" in self.scopes:
            index = int(name[:9]) - 1
            return _joined(self.scopes["@"][index:][:1])
        value = self.scopes.get(name)
        return None if value is None else _joined(value)

    def count_expansion(self, size: int, syntax: Syntax, node: Node) -> None:
        """Add to the size of all expanded text, and stop a script that expands without bound."""
        self._expanded_size += size
        if self._expanded_size > _MAX_EXPANDED_SIZE:
            raise syntax.error(node, "the variables expand past the limit of 4 MB.")


class Expander:
    """Turns a command's tokens into words, with variables, quotes and arithmetic expanded."""

    def __init__(self, syntax: Syntax, variables: Variables) -> None:
        self._syntax, self._variables = syntax, variables

    def expand_command(self, command: Sequence[list[Node]]) -> list[Word]:
        return [word for nodes in command for word in self._expand_word(nodes)]

    def expand_nodes(self, nodes: Sequence[Node]) -> list[Word]:
        """The expanded words under some nodes. The operators between them are skipped."""
        words = []
        for command in self._syntax.split_commands(nodes):
            if isinstance(command, list):
                words += self.expand_command(command)
        return words

    def _expand_word(self, nodes: list[Node]) -> list[Word]:
        """Expand one written word. An unquoted variable can turn it into several words, or none."""
        start, end, text = nodes[0].start_byte, nodes[-1].end_byte, self._syntax.text
        scopes, line = self._variables.scopes, self._syntax.line(nodes[0])
        assignment = ASSIGNMENT.match(text, start, end)
        array = re.fullmatch(r'("?)\$(?:\{(\w+)\[[@*]\]\}|\{?(@)\}?)\1', text[start:end])
        if is_redirection(nodes[0]):
            return []
        if array and (items := scopes.get(array[2] or array[3])) is not None:
            self._variables.count_expansion(10 * len(items), self._syntax, nodes[0])
            return list(items)
        if assignment and nodes[-1].type == "array":
            before = scopes.get(assignment[1], ()) if assignment[2] else ()
            self._variables.count_expansion(len(before), self._syntax, nodes[0])
            scopes[assignment[1]] = (*before, *self.expand_nodes(nodes[-1].children))
            return []
        words: list[list[str]] = [[]]
        for piece, splits in self._expand_span(nodes[0], nodes, start, end, quoted=False, depth=0):
            if assignment or not splits:
                words[-1].append(piece)
                continue
            first, *others = ([part] if part else [] for part in re.split(r"\s+", piece))
            words[-1] += first
            words += others
        return [Word("".join(parts), line) for parts in words if parts]

    def _expand_span(
        self, word: Node, nodes: list[Node], start: int, end: int, *, quoted: bool, depth: int
    ) -> Iterator[tuple[str, bool]]:
        """Expand the text from `start` to `end`, in which `nodes` lie.

        Yields each piece of the result, and whether spaces in that piece separate words.
        """
        if depth > MAX_DEPTH:
            raise self._syntax.error(word, f"this passes the limit of {MAX_DEPTH} nested levels.")
        position = start
        for node in nodes:
            if node.type in ATOMS:
                before = self._syntax.text[position : node.start_byte]
                yield from self._expand_plain_text(word, before, quoted=quoted)
                yield self._expand_node(node, depth), node.type in EXPANSIONS
                position = node.end_byte
                continue
            opening = re.match(r"""["'`]|\$[({]""", self._syntax.source(node))
            if opening and not quoted and (node.is_error or not node.is_named):
                raise self._syntax.error(word, f"this {opening[0]} is never closed.")
        yield from self._expand_plain_text(word, self._syntax.text[position:end], quoted=quoted)

    def _expand_plain_text(
        self, word: Node, text: str, *, quoted: bool
    ) -> Iterator[tuple[str, bool]]:
        """Expand `$NAME` and backslash escapes. Yields pieces as `_expand_span` does."""
        escape = r'\\["\\$`\n]' if quoted else r"\\[\s\S]"
        special = rf"(\0[^\0]*\0|{escape}|\$(?:[A-Za-z_]\w*|[\d@*#?$!]))"
        for part in re.split(special, text):
            if re.fullmatch(r"\$(\w+|[@*#?$!])", part):
                value = self._lookup(word, part[1:])
                yield (unknown(part) if value is None else value), True
            elif re.fullmatch(escape, part):
                yield part[1].strip("\n"), False
            elif part:
                yield part, False

    def _expand_node(self, node: Node, depth: int) -> str:
        """Expand a quoted string, a `${...}`, or arithmetic. Anything else is unknown."""
        source = self._syntax.source(node)
        if node.child_count and node.children[-1].is_missing:
            raise self._syntax.error(node, f"this {node.children[0].type} is never closed.")
        if node.type in ("raw_string", "ansi_c_string"):
            return source.removeprefix("$")[1:-1]
        if node.type == "string":
            return self._expand_inside(node, node.named_children, node.start_byte + 1, depth)
        arithmetic = _ARITHMETIC.fullmatch(source) if len(source) < 200 else None
        if arithmetic:
            value = self._calculate("".join(arithmetic.groups("")))
        else:
            value = self._expand_parameter(node, source, depth)
        return unknown(source) if value is None else value

    def _expand_parameter(self, node: Node, source: str, depth: int) -> str | None:
        """Expand `${NAME}`, `${NAME:-default}` or `${NAME:=default}`."""
        match = re.match(r"\$\{(\w+|[@*])(?:\[[@*]\])?(?::?([-=?])|\}$)", source)
        if not match:
            return None
        name, sign = match.groups()
        value = self._lookup(node, name)
        if sign in ("-", "=") and (not value or _is_external_value(value)):
            start = node.start_byte + match.end()
            inner = [token for token in tokens(node.children) if token.start_byte >= start]
            value = self._expand_inside(node, inner, start, depth + 1)
            if sign == "=":
                self._variables.scopes[name] = (Word(value, self._syntax.line(node)),)
        return value

    def _expand_inside(self, node: Node, inner: list[Node], start: int, depth: int) -> str:
        """Expand from `start` up to the closing quote or brace of `node`."""
        pieces = self._expand_span(node, inner, start, node.end_byte - 1, quoted=True, depth=depth)
        return "".join(text for text, _ in pieces)

    def _calculate(self, formula: str) -> str | None:
        """The result of integer arithmetic, or None if it cannot be calculated."""

        def value(match: re.Match[str]) -> str:
            return (self._variables.text(match[1] or match[2]) or "?")[:20]

        filled = re.sub(r"\$\{?(\w+)\}?|([A-Za-z_]\w*)", value, formula)
        plain = Word(re.sub(r"""[\\"']|\$(?=\(\()""", "", filled)).unmarked()
        try:
            result = _evaluate(ast.parse(plain.text.strip(), mode="eval").body)
        except (SyntaxError, ValueError, LookupError, ArithmeticError):
            return None
        return f"{result}{plain.marker}" if abs(result) < 2**63 else None

    def _lookup(self, node: Node, name: str) -> str | None:
        value = self._variables.text(name)
        self._variables.count_expansion(len(value or ""), self._syntax, node)
        return value


def _evaluate(node: ast.expr) -> int:
    if isinstance(node, ast.BinOp):
        return int(_OPERATORS[type(node.op)](_evaluate(node.left), _evaluate(node.right)))
    return int(str(ast.literal_eval(node)))


def unknown(text: str) -> str:
    """Mark text as unknown. It is shortened to one word, so that word splitting leaves it whole."""
    return UNKNOWN + re.sub(r"(?s)\s.*(.)", r"...\1", text.replace(UNKNOWN, "")) + UNKNOWN


def _is_external_value(text: str) -> bool:
    """Whether a value is just an argument of the script, or a variable of its environment."""
    return bool(re.fullmatch(r"\0\$\{?[\w#*]+\}?\0", text))


def merge_branches(before: Value | None, assigned: Sequence[Value | None]) -> Value:
    """A variable's value after a conditional whose branch is not known.

    `assigned` has what each branch assigns, or None for a branch that leaves the variable alone.
    The result is the earlier value, which is the script's default, or else the first branch's.
    It is marked as uncertain unless all branches agree.
    """
    outcomes = [before if value is None else value for value in assigned]
    always_set = None not in outcomes
    candidates = _prefer_literal_values([value for value in outcomes if value is not None])
    texts = {_joined(value) for value in candidates}
    if len(texts) == 1 and always_set:
        return candidates[0]
    if not any("--" in text for text in texts):
        if before and before in candidates and _joined(before):
            return _marked(before, DOUBTFUL)
        not_empty = [value for value in candidates if _joined(value)]
        return _marked((not_empty or candidates)[0], DOUBTFUL)

    # The variable holds flags. Those of the default are read. Those that a branch adds are kept
    # as optional, so that they can be reported.
    base = candidates[0] if before is None and always_set else before or ()
    added = [word for value in candidates for word in _flags_beyond(value, base)]
    if not all(text.startswith(_joined(base)) for text in texts):
        base = _marked(base, DOUBTFUL)
    return (*base, *_marked(added, OPTIONAL))


def _prefer_literal_values(candidates: list[Value]) -> list[Value]:
    """Treat a branch that replaces a default with a script's argument like `${1:-default}`."""
    literals = [value for value in candidates if not _is_external_value(_joined(value))]
    if any(_joined(value) for value in literals):
        return literals
    return [value for value in candidates if _joined(value)] or candidates


def _joined(value: Value | None) -> str:
    return " ".join(word.text for word in value or ())


def _flags_beyond(value: Value, base: Value) -> Value:
    """The flags that `value` adds to `base`."""
    if value[: len(base)] == base:
        return value[len(base) :]
    rest = _joined(value).removeprefix(_joined(base))
    if "--" not in rest:
        return ()
    return tuple(Word(text, value[0].line) for text in rest[rest.find("--") :].split())


def _marked(words: Sequence[Word], marker: str) -> Value:
    """Put a marker at the end of every space-separated part of the words."""
    end_of_part = rf"(?<=[^\s{marker}])(?!\S)"
    return tuple(Word(re.sub(end_of_part, marker, word.text), word.line) for word in words)
