"""A shell script as a tree, within limits of size and time. tree-sitter-bash parses it."""

from __future__ import annotations

import re
import time
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from minimoment.core.errors import InputError

if TYPE_CHECKING:
    from tree_sitter import Node

#: Stands on both sides of text whose value is not known. No file that was read can hold it.
UNKNOWN = "\0"
EXPANSIONS = ("expansion", "command_substitution", "arithmetic_expansion")
ATOMS = (*EXPANSIONS, "string", "raw_string", "ansi_c_string", "array")

_MOST_SECONDS = 2
#: The grammar takes quadratic time over a broken pipeline, and keeps the end markers of open
#: here-documents in a fixed buffer.
_LIMITS = (
    (r"\|", 1000, "1,000 pipes"),
    (r"(?<!<)<<(?!<)", 20, "20 here-documents"),
    (r"""(?<!<)<<-? *(?:[^\s<]{33}|'[^'\n]{33}|"[^"\n]{33})""", 0, "32 letters in an end marker"),
)
_MASKED = re.compile(
    r"""(?P<letters> \\[\\\w`] | (?<=\S)\\\n(?=\S)   # an escape, or a word that spans two lines
    | \0[^\0]*\0 )                                   # what an outer script could not expand
    | (?P<spaces> \\[^\S\n]*\n | \\[^\S\n]+\#.*\n    # a continuation, also with a comment after it
    | (?<=\s)[\^`][^\S\n]*\n(?=\s*-)                 # cmd's and PowerShell's
    | `[^\S\n]*\#[^`\n]*` )                          # a comment within a continued line
    | (?P<backticks> (?<=[=\s"])`[^`\n]{2,}` )        # a command in backticks, which becomes $(_)
    | (?<!\S)\#.*                                    # a comment, which no backslash continues""",
    re.VERBOSE,
)


class Syntax:
    """The text of a script and its tree.

    Args:
        outer: The script that holds this one, as in `bash -c "..."`, on the line `line`.
    """

    def __init__(self, text: str, file: str, outer: Syntax | None = None, line: int = 0) -> None:
        # What comes along when a command is copied from a web page or a terminal.
        self.text = re.sub(r"(?m)^(```\w*[^\S\n]*$|\$ (?=\S))", "", text) + "\n"
        self.file, self._line, self._masked = file, line, _mask(self.text) + "\n"
        self._line_ends = [found.start() for found in re.finditer("\n", self.text)]
        self._deadline: float = outer._deadline if outer else time.thread_time() + _MOST_SECONDS
        self.root = self._parse()

    def _parse(self) -> Node:
        for pattern, most, limit in _LIMITS:
            if len(re.findall(pattern, self._masked)) > most:
                raise InputError(f"{self.file} passes the limit of {limit}.")
        # Imported here, because `make gpu-report` runs without them.
        import tree_sitter_bash
        from tree_sitter import Language, Parser

        # Recovering from thousands of errors is slow too, so the text is cut off at a deadline.
        source = self._masked.encode()
        tree = Parser(Language(tree_sitter_bash.language())).parse(
            lambda at, _: source[at : at + 256] if time.thread_time() < self._deadline else b""
        )
        if time.thread_time() >= self._deadline:
            raise InputError(f"{self.file} passes the limit of {_MOST_SECONDS} s to parse.")
        return tree.root_node

    def source(self, node: Node) -> str:
        return self.text[node.start_byte : node.end_byte]

    def line(self, node: Node) -> int:
        return self._line or bisect_left(self._line_ends, node.start_byte) + 1

    def error(self, node: Node, problem: str) -> InputError:
        return InputError(f"{self.file}, line {self.line(node)}: {problem}")

    def phrases(
        self, nodes: Sequence[Node], whole: Collection[str] = ()
    ) -> Iterator[list[list[Node]] | Node]:
        """Each simple command as its words, each operator, and each node of a type in `whole`.

        A word is tokens that touch, or a redirection.
        """
        written: list[list[Node]] = []
        end = 0
        for node in tokens(nodes, whole):
            ends = not node.is_named and re.fullmatch(r"[;&|]+|[<>]?[()]+", node.type)
            alone = ends or node.type in whole
            if written and (alone or self._masked.find("\n", end, node.start_byte) >= 0):
                yield written
                written = []
            if alone:
                yield node
            else:
                # A flag is not a target: the > before it closes a placeholder such as <host>.
                target = written and is_redirection(written[-1][-1])
                target = target and not self.text.startswith("--", node.start_byte)
                if not (written and (node.start_byte == end or target)) or is_redirection(node):
                    written.append([])
                written[-1].append(node)
            end = node.end_byte
        if written:
            yield written


def tokens(nodes: Sequence[Node], whole: Collection[str] = ()) -> Iterator[Node]:
    """Leaves, quotes and expansions. They survive a syntax error, which commands may not."""
    stack = list(reversed(nodes))
    while stack:
        node = stack.pop()
        if node.type in ("comment", "heredoc_body", "heredoc_end", "file_descriptor"):
            continue
        if node.child_count and node.type not in ATOMS and node.type not in whole:
            stack += node.children[::-1]
        elif not node.is_missing:
            yield node


def is_redirection(node: Node) -> bool:
    return bool(re.match("&?[<>]", node.type))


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
