"""The commands of a shell script, as words with their lines. Nothing is run.

It follows quotes, continuations, arrays, arithmetic and the variables that the script itself sets.
What only a run could tell (`$1`, `$(nproc)`, the environment) stays as written, behind `UNKNOWN`.
"""

import ast
import operator
import re
from dataclasses import dataclass, field
from typing import Any

from minimoment.core.errors import InputError

#: Marks text whose value is not known. No file that was read can hold it.
UNKNOWN = "\0"

_MOST_EXPANDED = 4_000_000
_DEEPEST = 32
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_CONTINUATION = re.compile(r"\\[^\S\n]*\n|\\[^\S\n]+#.*\n|(?<=\s)[\^`][^\S\n]*\n(?=\s*-)")
_PLAIN = re.compile(r"""[^\s\\'"`$;&|<>()]+""")
_REDIRECTION = re.compile(r"&?[<>]+&?-?[^\S\n]*")
_HEREDOC = re.compile(r"""<<-?[^\S\n]*\\?["']?(\w+)["']?""")
_NAME = re.compile(r"[A-Za-z_]\w*|[\d@*#?$!]")
_BRACED = re.compile(r"(\w+|[@*])(?:\[[@*]\])?(?::?([-=?])(.*))?", re.DOTALL)
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
}


@dataclass(frozen=True)
class Word:
    text: str
    line: int = 0


@dataclass
class Command:
    words: list[Word]
    #: The variables as they stood when it would run.
    variables: dict[str, Word]


@dataclass
class Script:
    commands: list[Command] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def parse_script(text: str, file: str, watched: tuple[str, ...] = ()) -> Script:
    """`watched` names the variables that each command is to keep."""
    # What comes along when a command is copied from a web page or a terminal.
    text = re.sub(r"(?m)^(```\w*[^\S\n]*$|\$ (?=\S))", "", text)
    return _Parser(text + "\n", file, watched).parse()


def _unknown(text: str) -> str:
    """Shortened to one word, so that it stays whole where a variable is split."""
    return UNKNOWN + re.sub(r"(?s)\s.*(.)", r"...\1", text)


class _Parser:
    def __init__(self, text: str, file: str, watched: tuple[str, ...]) -> None:
        self.text, self.file, self.watched = text, file, watched
        self.at, self.line = 0, 1
        self.script = Script()
        self.variables: dict[str, Word] = {}
        self.arrays: dict[str, list[Word]] = {}
        self.doubtful: set[str] = set()
        self.branches = self.expanded = 0
        self.heredocs: list[str] = []

    def parse(self) -> Script:
        while self.at < len(self.text):
            self._finish(self._words(";&|()\n"))
        return self.script

    def _error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.file}, line {line}: {problem}")

    def _move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _line_end(self) -> int:
        return self.text.index("\n", self.at)

    def _words(self, ends: str) -> list[Word]:
        """The words up to one of the characters that end a command, which is passed too."""
        words: list[Word] = []
        while self.at < len(self.text):
            char = self.text[self.at]
            if found := _CONTINUATION.match(self.text, self.at):
                self._move(found.end())
            elif char == "#":
                self._move(self._line_end())
            elif found := _HEREDOC.match(self.text, self.at):
                self.heredocs.append(found[1])
                self._move(found.end())
            elif found := _REDIRECTION.match(self.text, self.at):
                if self.text[self.at - 2 : self.at].strip() in ("1", "2"):
                    del words[-1:]
                self._move(found.end())
                self._word()
            elif char in ends:
                self._move(self.at + 1)
                if char == "\n":
                    self._skip_heredocs()
                break
            elif char.isspace() or char in ";&|()":
                self._move(self.at + 1)
            else:
                words += self._word()
                if words and self.text.startswith("=(", self.at - 1) and ";" in ends:
                    self._array(words.pop())
        return words

    def _skip_heredocs(self) -> None:
        while self.heredocs and self.at < len(self.text):
            end = self._line_end()
            if self.text[self.at : end].strip() == self.heredocs[0]:
                del self.heredocs[0]
            self._move(end + 1)

    def _array(self, start: Word) -> None:
        items = self._words(")")
        if found := _ASSIGNMENT.fullmatch(start.text):
            before = self.arrays.get(found[1], []) if found[2] else []
            self.arrays[found[1]] = before + items
            self._spend(len(before))

    def _word(self) -> list[Word]:
        """One word as written, which an unquoted variable can turn into several or none."""
        line, start = self.line, self.at
        done: list[Word] = []
        parts: list[str] = []
        assigning = False
        while self.at < len(self.text):
            char = self.text[self.at]
            if found := _PLAIN.match(self.text, self.at):
                assigning |= self.at == start and bool(_ASSIGNMENT.match(found[0]))
                parts.append(found[0])
                self._move(found.end())
            elif char == "\\":
                if self.text[self.at + 1] != "\n" and _CONTINUATION.match(self.text, self.at):
                    break
                if self.text[self.at + 1] != "\n":
                    parts.append(self.text[self.at + 1])
                self._move(self.at + 2)
            elif (array := self._whole_array()) is not None:
                done += array
            elif char == "'":
                parts.append(self._until("'"))
            elif char == '"':
                parts.append(self._quoted())
            elif char in "$`":
                value = self._expansion()
                if assigning:
                    parts.append(value)
                    continue
                for index, piece in enumerate(re.split(r"\s+", value)):
                    if index and parts:
                        done.append(Word("".join(parts), line))
                        parts = []
                    parts += [piece] if piece else []
            else:
                break
        return [*done, Word("".join(parts), line)] if parts else done

    def _whole_array(self) -> list[Word] | None:
        found = re.compile(r'("?)\$\{(\w+)\[[@*]\]\}\1').match(self.text, self.at)
        if not found or found[2] not in self.arrays:
            return None
        self._move(found.end())
        self._spend(10 * len(self.arrays[found[2]]))
        return self.arrays[found[2]]

    def _until(self, quote: str) -> str:
        end = self.text.find(quote, self.at + 1)
        if end < 0:
            raise self._error(self.line, f"this {quote} is never closed.")
        inside = self.text[self.at + 1 : end]
        self._move(end + 1)
        return inside

    def _quoted(self) -> str:
        line = self.line
        parts: list[str] = []
        self._move(self.at + 1)
        while self.at < len(self.text):
            char = self.text[self.at]
            if char == '"':
                self._move(self.at + 1)
                return "".join(parts)
            if char in "$`":
                parts.append(self._expansion())
            elif char == "\\" and self.text[self.at + 1] in '"\\$`\n':
                parts.append(self.text[self.at + 1].strip("\n"))
                self._move(self.at + 2)
            else:
                parts.append(char)
                self._move(self.at + 1)
        raise self._error(line, 'this " is never closed.')

    def _expansion(self) -> str:
        start, after = self.at, self.text[self.at + 1]
        if self.text[start] == "`":
            inside = self._until("`")
            # A command that is only a comment is how people annotate a continued line.
            return "" if inside.lstrip().startswith("#") else _unknown(f"`{inside}`")
        value: str | None
        if after == "(":
            inside = self._bracketed("(", ")")
            value = self._arithmetic(inside) if inside.startswith("(") else None
        elif after == "{":
            value = self._braced(self._bracketed("{", "}"))
        elif found := _NAME.match(self.text, start + 1):
            self._move(found.end())
            value = self._lookup(found[0])
        else:
            self._move(start + 1)
            return "$"
        return _unknown(self.text[start : self.at]) if value is None else value

    def _bracketed(self, opening: str, closing: str) -> str:
        depth = 0
        for found in re.compile(f"[{opening}{closing}]").finditer(self.text, self.at):
            depth += 1 if found[0] == opening else -1
            if depth > _DEEPEST:
                raise self._error(self.line, f"this passes the limit of {_DEEPEST} nested levels.")
            if not depth:
                inside = self.text[self.at + 2 : found.start()]
                self._move(found.end())
                return inside
        raise self._error(self.line, f"this ${opening} is never closed.")

    def _braced(self, inside: str) -> str | None:
        found = _BRACED.fullmatch(inside)
        if not found:
            return None
        name, operation, fallback = found.groups()
        value = self._lookup(name)
        if (value and UNKNOWN not in value) or operation not in ("-", "="):
            return value
        outer = self.text, self.at, self.line
        self.text, self.at = '"' + re.sub("[\"']", "", fallback) + ' "', 0
        value = self._quoted()[:-1]
        self.text, self.at, self.line = outer
        if operation == "=":
            self.variables[name] = Word(value, self.line)
        return value

    def _lookup(self, name: str) -> str | None:
        if name in self.arrays:
            value = " ".join(item.text for item in self.arrays[name])
        elif name in self.variables:
            value = self.variables[name].text
        else:
            return None
        if name in self.doubtful:
            self.doubtful.remove(name)
            self.script.notes.append(
                f"{self.file} changes ${name} under a condition. The value from line "
                f"{self.variables[name].line} was used."
            )
        self._spend(len(value))
        return value

    def _spend(self, size: int) -> None:
        self.expanded += size
        if self.expanded > _MOST_EXPANDED:
            raise self._error(self.line, "the variables expand past the limit of 4 MB.")

    def _arithmetic(self, expression: str) -> str | None:
        def evaluate(node: ast.AST) -> int:
            if isinstance(node, ast.BinOp):
                return int(_OPERATORS[type(node.op)](evaluate(node.left), evaluate(node.right)))
            if isinstance(node, ast.Name):
                return int(self.variables[node.id].text[:20])
            return int(ast.literal_eval(node))

        plain = re.sub(r"[${}]", "", expression)
        if not re.fullmatch(r"[\w +\-*/%()]{1,200}", plain) or re.search(r"\b\d+[^\W\d]", plain):
            return None
        try:
            result = evaluate(ast.parse(plain, mode="eval").body)
        except (SyntaxError, ValueError, TypeError, LookupError, ArithmeticError, MemoryError):
            return None
        return str(result) if abs(result) < 2**63 else None

    def _finish(self, words: list[Word]) -> None:
        """Apply a command's assignments, and keep the rest of it."""
        start = 0
        while start < len(words) and words[start].text in _KEYWORDS:
            self.branches = max(self.branches + _KEYWORDS[words[start].text], 0)
            start += 1
        assignments = []
        while start < len(words) and (found := _ASSIGNMENT.fullmatch(words[start].text)):
            assignments.append((found[1], found[2], Word(found[3], words[start].line)))
            start += 1
        if start == len(words):
            for assignment in assignments:
                self._assign(*assignment)
            return
        commands, words = self.script.commands, words[start:]
        if words[0].text.startswith("--") and commands and not self.branches:
            if self.text.startswith("#!"):
                self.script.notes.append(
                    f"{self.file}, line {words[0].line}: a shell would not pass this flag or "
                    "those after it, because a comment, a blank line or a missing backslash ends "
                    "the command above. They were read as part of it."
                )
            commands[-1].words += words
            return
        seen = {name: self.variables[name] for name in self.watched if name in self.variables}
        commands.append(Command(words, seen | {name: word for name, _, word in assignments}))

    def _assign(self, name: str, append: str, value: Word) -> None:
        before = self.variables.get(name)
        if before and append:
            value = Word(before.text + value.text, value.line)
            self._spend(len(value.text))
        elif before and self.branches and UNKNOWN not in before.text:
            # Which branch runs is not known. The first value is usually the script's default.
            if UNKNOWN not in value.text and value.text != before.text:
                self.doubtful.add(name)
            return
        self.variables[name] = value


#: Words that come before a command, and how each changes the depth of conditions.
_KEYWORDS = {
    **dict.fromkeys(("if", "case"), 1),
    **dict.fromkeys(("fi", "esac"), -1),
    **dict.fromkeys(("then", "else", "elif", "do", "{", "!"), 0),
    **dict.fromkeys(("export", "local", "readonly", "declare", "env"), 0),
}
