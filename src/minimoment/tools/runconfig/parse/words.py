"""A script's variables, and its words once they are expanded.

What only a run could tell (`$1`, `$(nproc)`, the environment) stays as it was written, between two
`UNKNOWN`. Text that hangs on an undecided condition carries a mark, wherever it is copied to.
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

#: End a word that may have another value, and one that may not be there. No text holds them.
DOUBTFUL, OPTIONAL = "\ud800", "\ud801"
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
DEEPEST = 32

_MOST_EXPANDED = 4_000_000
_ARITHMETIC = re.compile(
    r"\$\(\((.*)\)\)|\$\[(.*)\]|(?:\$\(|`) *(?:expr (.*)|echo (.*)\| *bc *)[)`]"
)
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_OPERATORS |= {ast.Div: operator.floordiv, ast.Mod: operator.mod}


class Word(NamedTuple):
    """`doubt` is `DOUBTFUL`, `OPTIONAL` or empty, once the marks are out of the text."""

    text: str
    line: int = 0
    doubt: str = ""

    def unmarked(self) -> Word:
        doubt = next((mark for mark in (OPTIONAL, DOUBTFUL) if mark in self.text), "")
        return Word(self.text.replace(DOUBTFUL, "").replace(OPTIONAL, ""), self.line, doubt)

    @property
    def certain(self) -> bool:
        return not re.search(f"[{UNKNOWN}{DOUBTFUL}{OPTIONAL}]", self.text)


#: The items of an array, or the one of a plain variable.
Value = tuple[Word, ...]


class Variables:
    """The variables of a script, in nested scopes. "@" holds a function's arguments."""

    def __init__(self, given: dict[str, Value]) -> None:
        self.scopes = ChainMap(given)
        self._expanded = 0

    def text(self, name: str) -> str | None:
        if name.isdecimal() and name != "0" and "@" in self.scopes:
            return "".join(word.text for word in self.scopes["@"][int(name[:9]) - 1 :][:1])
        if (value := self.scopes.get(name)) is None:
            return None
        return " ".join(word.text for word in value)

    def spend(self, size: int, syntax: Syntax, node: Node) -> None:
        self._expanded += size
        if self._expanded > _MOST_EXPANDED:
            raise syntax.error(node, "the variables expand past the limit of 4 MB.")


class Expander:
    def __init__(self, syntax: Syntax, variables: Variables) -> None:
        self._syntax, self._variables = syntax, variables

    def all(self, written: Sequence[list[Node]]) -> list[Word]:
        return [word for nodes in written for word in self._words(nodes)]

    def within(self, nodes: Sequence[Node]) -> list[Word]:
        """The words among some nodes, whatever lies between them."""
        phrases = self._syntax.phrases(nodes)
        return [word for phrase in phrases if isinstance(phrase, list) for word in self.all(phrase)]

    def _words(self, nodes: list[Node]) -> list[Word]:
        """One word as written, which an unquoted variable can turn into several or none."""
        start, end, text = nodes[0].start_byte, nodes[-1].end_byte, self._syntax.text
        scopes, line = self._variables.scopes, self._syntax.line(nodes[0])
        assignment = ASSIGNMENT.match(text, start, end)
        array = re.fullmatch(r'("?)\$(?:\{(\w+)\[[@*]\]\}|\{?(@)\}?)\1', text[start:end])
        if is_redirection(nodes[0]):
            return []
        if array and (items := scopes.get(array[2] or array[3])) is not None:
            self._variables.spend(10 * len(items), self._syntax, nodes[0])
            return list(items)
        if assignment and nodes[-1].type == "array":
            before = scopes.get(assignment[1], ()) if assignment[2] else ()
            self._variables.spend(len(before), self._syntax, nodes[0])
            scopes[assignment[1]] = (*before, *self.within(nodes[-1].children))
            return []
        words: list[list[str]] = [[]]
        for piece, splits in self._pieces(nodes[0], nodes, start, end):
            if assignment or not splits:
                words[-1].append(piece)
                continue
            first, *others = ([part] if part else [] for part in re.split(r"\s+", piece))
            words[-1] += first
            words += others
        return [Word("".join(parts), line) for parts in words if parts]

    def _pieces(
        self, word: Node, nodes: list[Node], at: int, end: int, quoted: bool = False, depth: int = 0
    ) -> Iterator[tuple[str, bool]]:
        """The text of a span piece by piece, and whether spaces in each would part words."""
        if depth > DEEPEST:
            raise self._syntax.error(word, f"this passes the limit of {DEEPEST} nested levels.")
        escape = r'\\["\\$`\n]' if quoted else r"\\[\s\S]"
        special = rf"(\0[^\0]*\0|{escape}|\$(?:[A-Za-z_]\w*|[\d@*#?$!]))"
        for node in (*nodes, None):
            if node and node.type not in ATOMS:
                sign = re.match(r"""["'`]|\$[({]""", self._syntax.source(node))
                if sign and not quoted and (node.is_error or not node.is_named):
                    raise self._syntax.error(word, f"this {sign[0]} is never closed.")
                continue
            plain = self._syntax.text[at : node.start_byte if node else end]
            for part in filter(None, re.split(special, plain)):
                if re.fullmatch(r"\$(\w+|[@*#?$!])", part):
                    value = self._lookup(word, part[1:])
                    yield unknown(part) if value is None else value, True
                else:
                    yield part[1].strip("\n") if re.fullmatch(escape, part) else part, False
            if node:
                yield self._expand(node, depth), node.type in EXPANSIONS
                at = node.end_byte

    def _expand(self, node: Node, depth: int) -> str:
        source, start, end = self._syntax.source(node), node.start_byte, node.end_byte
        if node.child_count and node.children[-1].is_missing:
            raise self._syntax.error(node, f"this {node.children[0].type} is never closed.")
        if node.type in ("raw_string", "ansi_c_string"):
            return source.removeprefix("$")[1:-1]
        if node.type == "string":
            pieces = self._pieces(node, node.named_children, start + 1, end - 1, True, depth)
            return "".join(text for text, _ in pieces)
        value = None
        if len(source) < 200 and (found := _ARITHMETIC.fullmatch(source)):
            value = self._calculate("".join(found.groups("")))
        elif found := re.match(r"\$\{(\w+|[@*])(?:\[[@*]\])?(?::?([-=?])|\}$)", source):
            value = self._lookup(node, found[1])
            if found[2] in ("-", "=") and (not value or is_outside(value)):
                at = start + found.end()
                inner = [token for token in tokens(node.children) if token.start_byte >= at]
                pieces = self._pieces(node, inner, at, end - 1, True, depth + 1)
                value = "".join(text for text, _ in pieces)
                if found[2] == "=":
                    self._variables.scopes[found[1]] = (Word(value, self._syntax.line(node)),)
        return unknown(source) if value is None else value

    def _calculate(self, formula: str) -> str | None:
        def value(found: re.Match[str]) -> str:
            return (self._variables.text(found[1] or found[2]) or "?")[:20]

        filled = re.sub(r"\$\{?(\w+)\}?|([A-Za-z_]\w*)", value, formula)
        plain = Word(re.sub(r"""[\\"']|\$(?=\(\()""", "", filled)).unmarked()
        try:
            result = _evaluate(ast.parse(plain.text.strip(), mode="eval").body)
        except (SyntaxError, ValueError, LookupError, ArithmeticError):
            return None
        return f"{result}{plain.doubt}" if abs(result) < 2**63 else None

    def _lookup(self, node: Node, name: str) -> str | None:
        value = self._variables.text(name)
        self._variables.spend(len(value or ""), self._syntax, node)
        return value


def _evaluate(node: ast.expr) -> int:
    if isinstance(node, ast.BinOp):
        return int(_OPERATORS[type(node.op)](_evaluate(node.left), _evaluate(node.right)))
    return int(str(ast.literal_eval(node)))


def unknown(text: str) -> str:
    """Shortened to one word, so that it stays whole where a variable is split."""
    return UNKNOWN + re.sub(r"(?s)\s.*(.)", r"...\1", text.replace(UNKNOWN, "")) + UNKNOWN


def is_outside(text: str) -> bool:
    """Whether a value is just an argument of the script, or a variable of its environment."""
    return bool(re.fullmatch(r"\0\$\{?[\w#*]+\}?\0", text))


def either(before: Value | None, outcomes: Sequence[Value | None]) -> Value:
    """A variable after a branch that only a run would choose. An outcome of None leaves it alone.

    It keeps its earlier value, which is the script's default, or else takes the first one.
    """
    paths = [before if outcome is None else outcome for outcome in outcomes]
    values = [path for path in paths if path is not None]
    # What replaces a default with one of the script's arguments is like `${1:-default}`.
    given = [value for value in values if not is_outside(_joined(value))]
    values = given if any(map(_joined, given)) else [v for v in values if _joined(v)] or values
    texts = list(dict.fromkeys(map(_joined, values)))
    if len(texts) == 1 and None not in paths:
        return values[0]
    if not any("--" in text for text in texts):
        first = before if before in values and _joined(before) else None
        return _marked(first or next(filter(_joined, values), values[0]), DOUBTFUL)
    # Lists of flags: the default's are read, and any others are kept to be accounted for.
    base = values[0] if before is None and None not in paths else before or ()
    kept = base if all(text.startswith(_joined(base)) for text in texts) else None
    added = [word for value in values for word in _flags_beyond(value, base)]
    return (*(_marked(base, DOUBTFUL) if kept is None else kept), *_marked(added, OPTIONAL))


def _joined(value: Value | None) -> str:
    return " ".join(word.text for word in value or ())


def _flags_beyond(value: Value, base: Value) -> Value:
    if value[: len(base)] == base:
        return value[len(base) :]
    rest = _joined(value).removeprefix(_joined(base))
    return tuple(Word(text, value[0].line) for text in rest[rest.find("--") :].split()) * (
        "--" in rest
    )


def _marked(words: Sequence[Word], mark: str) -> Value:
    return tuple(Word(re.sub(rf"(?<=[^\s{mark}])(?!\S)", mark, w.text), w.line) for w in words)
