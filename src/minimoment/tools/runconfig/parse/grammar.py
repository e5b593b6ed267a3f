"""Parses a shell script into a tree with tree-sitter-bash, within limits of size and time."""

from __future__ import annotations

import re
import time
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from minimoment.core.errors import InputError

if TYPE_CHECKING:
    from tree_sitter import Node

#: Marks both ends of text whose value is not known. `decode_text` refuses a file that holds it.
UNKNOWN = "\0"
EXPANSIONS = ("expansion", "command_substitution", "arithmetic_expansion")
#: The types of node that count as one token, although they have children.
ATOMS = (*EXPANSIONS, "string", "raw_string", "ansi_c_string", "array")

_MAX_SECONDS = 2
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
        outer: The script that contains this one, as in `bash -c "..."`.
        line: The line of `outer` on which this script stands.
    """

    def __init__(self, text: str, file: str, outer: Syntax | None = None, line: int = 0) -> None:
        # Drop the Markdown fences and "$ " prompts that get copied from a web page or a terminal.
        self.text = re.sub(r"(?m)^(```\w*[^\S\n]*$|\$ (?=\S))", "", text) + "\n"
        self.file = file
        self._line = line
        self._masked = _mask(self.text) + "\n"
        self._line_ends = [match.start() for match in re.finditer("\n", self.text)]
        self._deadline: float = outer._deadline if outer else time.thread_time() + _MAX_SECONDS
        self.root = self._parse()

    def _parse(self) -> Node:
        for pattern, max_count, description in _LIMITS:
            if len(re.findall(pattern, self._masked)) > max_count:
                raise InputError(f"{self.file} passes the limit of {description}.")
        # Imported here, because `make gpu-report` runs without them.
        import tree_sitter_bash
        from tree_sitter import Language, Parser

        # Recovering from thousands of errors is slow too, so the text is cut off at a deadline.
        source = self._masked.encode()
        tree = Parser(Language(tree_sitter_bash.language())).parse(
            lambda offset, _: (
                source[offset : offset + 256] if time.thread_time() < self._deadline else b""
            )
        )
        if time.thread_time() >= self._deadline:
            raise InputError(f"{self.file} passes the limit of {_MAX_SECONDS} s to parse.")
        return tree.root_node

    def source(self, node: Node) -> str:
        return self.text[node.start_byte : node.end_byte]

    def line(self, node: Node) -> int:
        return self._line or bisect_left(self._line_ends, node.start_byte) + 1

    def error(self, node: Node, problem: str) -> InputError:
        return InputError(f"{self.file}, line {self.line(node)}: {problem}")

    def split_commands(
        self, nodes: Sequence[Node], unsplit_types: Collection[str] = ()
    ) -> Iterator[list[list[Node]] | Node]:
        """Split nodes into simple commands, the operators between them, and compound statements.

        A simple command is yielded as a list of words. Each word is a list of tokens that touch,
        or a redirection with its target. An operator, or a node whose type is in `unsplit_types`,
        is yielded as a single node.
        """
        words: list[list[Node]] = []
        previous_end = 0
        for node in tokens(nodes, unsplit_types):
            is_operator = not node.is_named and re.fullmatch(r"[;&|]+|[<>]?[()]+", node.type)
            stands_alone = is_operator or node.type in unsplit_types
            on_new_line = self._masked.find("\n", previous_end, node.start_byte) >= 0
            if words and (stands_alone or on_new_line):
                yield words
                words = []
            if stands_alone:
                yield node
            elif words and self._continues_word(node, words[-1], previous_end):
                words[-1].append(node)
            else:
                words.append([node])
            previous_end = node.end_byte
        if words:
            yield words

    def _continues_word(self, node: Node, word: list[Node], word_end: int) -> bool:
        if is_redirection(node):
            return False
        if node.start_byte == word_end:
            return True
        # A flag is not a redirection's target: the > before it closes a placeholder like <host>.
        return is_redirection(word[-1]) and not self.text.startswith("--", node.start_byte)


def tokens(nodes: Sequence[Node], unsplit_types: Collection[str] = ()) -> Iterator[Node]:
    """The leaves, quotes and expansions under `nodes`.

    Commands are rebuilt from these, because a syntax error can garble the tree's command nodes.
    """
    stack = list(reversed(nodes))
    while stack:
        node = stack.pop()
        if node.type in ("comment", "heredoc_body", "heredoc_end", "file_descriptor"):
            continue
        if node.child_count and node.type not in ATOMS and node.type not in unsplit_types:
            stack += node.children[::-1]
        elif not node.is_missing:
            yield node


def is_redirection(node: Node) -> bool:
    return bool(re.match("&?[<>]", node.type))


def _mask(text: str) -> str:
    """Blank out what the grammar would misread, and keep every position the same.

    It would misread the ways in which people continue lines, backticks, and `$NAME` inside a word.
    The result is ASCII, so that a node's byte offsets are also positions in `text`.
    """

    def blank(match: re.Match[str]) -> str:
        length = len(match[0])
        if match["backticks"]:
            return f"$({'_' * (length - 3)})"
        if match["letters"]:
            return "_" * length
        if match["spaces"]:
            return " " * length
        return match[0]

    masked = _MASKED.sub(blank, text)
    with_plain_spaces = re.sub(r"[^\S\n]", " ", masked)
    return re.sub(r"[^\n -~]|\$(?=\w)", "_", with_plain_spaces)
