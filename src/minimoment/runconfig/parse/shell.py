"""The commands of a shell script, as words with their lines. Nothing is run.

tree-sitter-bash parses it. This file expands the arrays, arithmetic and variables that the script
sets. What only a run could tell (`$1`, `$(nproc)`, the environment) stays, behind `UNKNOWN`.
"""

from __future__ import annotations

import operator
import re
import time
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from minimoment.core.errors import InputError

if TYPE_CHECKING:
    from tree_sitter import Node

#: Marks text whose value is not known. No file that was read can hold it.
UNKNOWN = "\0"
#: The variables that each command keeps, because launchers read them.
WATCHED = ("NPROC_PER_NODE", "NNODES", "CUDA_VISIBLE_DEVICES")

_MOST_EXPANDED, _MOST_SECONDS, _DEEPEST = 4_000_000, 2, 32
#: The grammar takes quadratic time over a broken pipeline, and keeps the end markers of open
#: here-documents in a fixed buffer.
_LIMITS = (
    (r"\|", 1000, "1,000 pipes"),
    (r"(?<!<)<<(?!<)", 20, "20 here-documents"),
    (r"""(?<!<)<<-? *(?:[^\s<]{33}|'[^'\n]{33}|"[^"\n]{33})""", 0, "32 letters in an end marker"),
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_EXPANSIONS = ("expansion", "command_substitution", "arithmetic_expansion")
_ATOMS = (*_EXPANSIONS, "string", "raw_string", "ansi_c_string", "array")
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_OPERATORS |= {"/": operator.floordiv, "%": operator.mod}
#: Words that come before a command, and how each changes the depth of conditions.
_KEYWORDS = {"if": 1, "case": 1, "fi": -1, "esac": -1}
_KEYWORDS |= dict.fromkeys(("then", "else", "elif", "do", "{", "!"), 0)
_KEYWORDS |= dict.fromkeys(("export", "local", "readonly", "declare", "env"), 0)
_MASKED = re.compile(
    r"""(?P<letters> \\[\\\w`] | (?<=\S)\\\n(?=\S) ) # an escape, or a word that spans two lines
    | (?P<spaces> \\[^\S\n]*\n | \\[^\S\n]+\#.*\n    # a continuation, also with a comment after it
    | (?<=\s)[\^`][^\S\n]*\n(?=\s*-)                 # cmd's and PowerShell's
    | `[^\S\n]*\#[^`\n]*` )                          # a comment within a continued line
    | (?P<backticks> (?<=[=\s"])`[^`\n]{2,}` )        # a command in backticks, which becomes $(_)
    | (?<!\S)\#.*                                    # a comment, which no backslash continues""",
    re.VERBOSE,
)


class Word(NamedTuple):
    text: str
    line: int = 0


class ShellCommand(NamedTuple):
    words: list[Word]
    #: The watched variables as they stood when it would run.
    variables: dict[str, Word]


def _mask(text: str) -> str:
    """The script as the grammar gets it: as long as before, but without what it would misread.

    That is the ways in which people continue lines, backticks, and `$NAME` within a word. It is
    all ASCII, so that a node's bytes are the positions of its text.
    """

    def blank(found: re.Match[str]) -> str:
        if found["backticks"]:
            return f"$({'_' * (len(found[0]) - 3)})"
        return ("_" if found["letters"] else " ") * len(found[0]) if found.lastgroup else found[0]

    return re.sub(r"[^\n -~]|\$(?=\w)", "_", re.sub(r"[^\S\n]", " ", _MASKED.sub(blank, text)))


class ShellScript:
    """Its `commands` in the order that they are written, and `notes` on how they were read."""

    def __init__(self, text: str, file: str) -> None:
        # What comes along when a command is copied from a web page or a terminal.
        self._text = re.sub(r"(?m)^(```\w*[^\S\n]*$|\$ (?=\S))", "", text) + "\n"
        self._file, self._masked = file, _mask(self._text) + "\n"
        self._line_ends = [found.start() for found in re.finditer("\n", self._text)]
        self._variables: dict[str, Word] = {}
        self._arrays: dict[str, list[Word]] = {}
        self._doubtful: set[str] = set()
        self._line, self._branches, self._expanded = 1, 0, 0
        self.commands: list[ShellCommand] = []
        self.notes: list[str] = []
        for words in self._split(self._parse()):
            self._run(words)

    def _parse(self) -> Node:
        for pattern, most, limit in _LIMITS:
            if len(re.findall(pattern, self._masked)) > most:
                raise InputError(f"{self._file} passes the limit of {limit}.")
        # Recovering from thousands of errors is slow too, so the text is cut off at a deadline.
        source, deadline = self._masked.encode(), time.thread_time() + _MOST_SECONDS
        # Imported here, because `make gpu-report` runs without them.
        import tree_sitter_bash
        from tree_sitter import Language, Parser

        tree = Parser(Language(tree_sitter_bash.language())).parse(
            lambda at, _: source[at : at + 256] if time.thread_time() < deadline else b""
        )
        if time.thread_time() >= deadline:
            raise InputError(f"{self._file} passes the limit of {_MOST_SECONDS} s to parse.")
        return tree.root_node

    def _error(self, problem: str) -> InputError:
        return InputError(f"{self._file}, line {self._line}: {problem}")

    def _source(self, node: Node) -> str:
        return self._text[node.start_byte : node.end_byte]

    def _tokens(self, root: Node) -> Iterator[Node]:
        """Leaves, quotes and expansions. They survive a syntax error, which commands may not."""
        stack = root.children[::-1]
        while stack:
            node = stack.pop()
            if node.type in ("comment", "heredoc_body", "heredoc_end", "file_descriptor"):
                continue
            if node.child_count and node.type not in _ATOMS:
                stack += node.children[::-1]
            elif not node.is_missing:
                yield node

    def _split(self, root: Node) -> Iterator[list[Word]]:
        """The words of each command, expanded only once the one before has run."""
        written: list[list[Node]] = []  # A word is tokens that touch, or a redirection.
        end = 0
        for node in self._tokens(root):
            ends = not node.is_named and re.fullmatch(r"[;&|]+|[<>]?[()]+", node.type)
            if ends or "\n" in self._masked[end : node.start_byte]:
                yield [word for nodes in written for word in self._words(nodes)]
                written = []
            if not ends:
                # A flag is not a target: the > before it closes a placeholder such as <host>.
                target = written and _is_redirection(written[-1][-1])
                target = target and not self._text.startswith("--", node.start_byte)
                if not (written and (node.start_byte == end or target)) or _is_redirection(node):
                    written.append([])
                written[-1].append(node)
            end = node.end_byte
        yield [word for nodes in written for word in self._words(nodes)]

    def _words(self, nodes: list[Node]) -> list[Word]:
        """One word as written, which an unquoted variable can turn into several or none."""
        start, end = nodes[0].start_byte, nodes[-1].end_byte
        line = self._line = bisect_left(self._line_ends, start) + 1
        assignment = _ASSIGNMENT.match(self._text, start, end)
        array = re.fullmatch(r'("?)\$\{(\w+)\[[@*]\]\}\1', self._text[start:end])
        if _is_redirection(nodes[0]):
            return []
        if array and array[2] in self._arrays:
            self._spend(10 * len(self._arrays[array[2]]))
            return self._arrays[array[2]]
        if assignment and nodes[-1].type == "array":
            before = self._arrays.get(assignment[1], []) if assignment[2] else []
            self._spend(len(before))
            items = [word for words in self._split(nodes[-1]) for word in words]
            self._arrays[assignment[1]] = before + items
            return []
        words: list[list[str]] = [[]]
        for text, splits in self._pieces(nodes, start, end):
            if assignment or not splits:
                words[-1].append(text)
                continue
            first, *others = ([piece] if piece else [] for piece in re.split(r"\s+", text))
            words[-1] += first
            words += others
        return [Word("".join(parts), line) for parts in words if parts]

    def _pieces(
        self, nodes: list[Node], at: int, end: int, quoted: bool = False, depth: int = 0
    ) -> Iterator[tuple[str, bool]]:
        """The text of a span piece by piece, and whether spaces in each would part words."""
        if depth > _DEEPEST:
            raise self._error(f"this passes the limit of {_DEEPEST} nested levels.")
        escape = r'\\["\\$`\n]' if quoted else r"\\[\s\S]"
        for node in (*nodes, None):
            if node and node.type not in _ATOMS:
                sign = re.match(r"""["'`]|\$[({]""", self._source(node))
                if sign and not quoted and (node.is_error or not node.is_named):
                    raise self._error(f"this {sign[0]} is never closed.")
                continue
            plain = self._text[at : node.start_byte if node else end]
            for part in filter(None, re.split(rf"({escape}|\$(?:[A-Za-z_]\w*|[\d@*#?$!]))", plain)):
                if re.fullmatch(r"\$(\w+|[@*#?$!])", part):
                    value = self._lookup(part[1:])
                    yield _unknown(part) if value is None else value, True
                else:
                    yield part[1].strip("\n") if re.fullmatch(escape, part) else part, False
            if node:
                yield self._expand(node, depth), node.type in _EXPANSIONS
                at = node.end_byte

    def _expand(self, node: Node, depth: int) -> str:
        source, start, end = self._source(node), node.start_byte, node.end_byte
        if node.child_count and node.children[-1].is_missing:
            raise self._error(f"this {node.children[0].type} is never closed.")
        if node.type in ("raw_string", "ansi_c_string"):
            return source.removeprefix("$")[1:-1]
        if node.type == "string":
            pieces = self._pieces(node.named_children, start + 1, end - 1, True, depth)
            return "".join(text for text, _ in pieces)
        value = None
        if node.type == "arithmetic_expansion" and len(source) < 200:
            with suppress(ValueError, LookupError, ArithmeticError):
                result = self._calculate(node)
                value = str(result) if abs(result) < 2**63 else None
        elif found := re.match(r"\$\{(\w+|[@*])(?:\[[@*]\])?(?::?([-=?])|\}$)", source):
            value = self._lookup(found[1])
            if found[2] in ("-", "=") and (not value or UNKNOWN in value):
                at = start + found.end()
                inner = [token for token in self._tokens(node) if token.start_byte >= at]
                pieces = self._pieces(inner, at, end - 1, True, depth + 1)
                value = "".join(text for text, _ in pieces)
                if found[2] == "=":
                    self._variables[found[1]] = Word(value, self._line)
        return _unknown(source) if value is None else value

    def _calculate(self, node: Node) -> int:
        if node.type in ("binary_expression", "unary_expression"):
            *left, sign, right = node.children
            first = self._calculate(left[0]) if left else 0
            return int(_OPERATORS[sign.type](first, self._calculate(right)))
        if node.type in ("arithmetic_expansion", "parenthesized_expression"):
            (inner,) = node.named_children
            return self._calculate(inner)
        name = self._source(node).strip("${}")
        return int(name if node.type == "number" else self._variables[name].text[:20])

    def _lookup(self, name: str) -> str | None:
        if name in self._arrays:
            value = " ".join(item.text for item in self._arrays[name])
        elif name in self._variables:
            value = self._variables[name].text
        else:
            return None
        if name in self._doubtful:
            self._doubtful.remove(name)
            self.notes.append(
                f"{self._file} changes ${name} under a condition. The value from line "
                f"{self._variables[name].line} was used."
            )
        self._spend(len(value))
        return value

    def _spend(self, size: int) -> None:
        self._expanded += size
        if self._expanded > _MOST_EXPANDED:
            raise self._error("the variables expand past the limit of 4 MB.")

    def _run(self, words: list[Word]) -> None:
        """Apply a command's assignments, and keep the rest of it."""
        start, assignments = 0, []
        while start < len(words) and words[start].text in _KEYWORDS:
            self._branches = max(self._branches + _KEYWORDS[words[start].text], 0)
            start += 1
        while start < len(words) and (found := _ASSIGNMENT.fullmatch(words[start].text)):
            assignments.append((found[1], found[2], Word(found[3], words[start].line)))
            start += 1
        if not (words := words[start:]):
            for assignment in assignments:
                self._assign(*assignment)
        elif words[0].text.startswith("--") and self.commands and not self._branches:
            if self._text.startswith("#!"):
                self.notes.append(
                    f"{self._file}, line {words[0].line}: a shell would not pass this flag or "
                    "those after it, because a comment, a blank line or a missing backslash ends "
                    "the command above. They were read as part of it."
                )
            self.commands[-1].words.extend(words)
        else:
            seen = {name: self._variables[name] for name in WATCHED if name in self._variables}
            seen |= {name: word for name, _, word in assignments if name in WATCHED}
            self.commands.append(ShellCommand(words, seen))

    def _assign(self, name: str, append: str, value: Word) -> None:
        before = self._variables.get(name)
        if before and append:
            value = Word(before.text + value.text, value.line)
            self._spend(len(value.text))
        elif before and self._branches and UNKNOWN not in before.text:
            # Which branch runs is not known. The first value is usually the script's default.
            if UNKNOWN not in value.text and value.text != before.text:
                self._doubtful.add(name)
            return
        self._variables[name] = value


def _is_redirection(node: Node) -> bool:
    return bool(re.match("&?[<>]", node.type))


def _unknown(text: str) -> str:
    """Shortened to one word, so that it stays whole where a variable is split."""
    return UNKNOWN + re.sub(r"(?s)\s.*(.)", r"...\1", text)
