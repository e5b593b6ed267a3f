"""Lists the commands that a shell script would run, as words with line numbers. Nothing is run.

`parse_script` follows assignments, conditions, loops, functions, subshells, `eval` and `bash -c`.
Where only a run would tell which branch is taken, it follows all of them, and marks the values that
differ between them as doubtful.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from itertools import pairwise, takewhile
from typing import TYPE_CHECKING, NamedTuple

from minimoment.tools.runconfig.parse import slurm
from minimoment.tools.runconfig.parse.conditions import negated, succeeds
from minimoment.tools.runconfig.parse.expansion import (
    ASSIGNMENT,
    MAX_DEPTH,
    Expander,
    Value,
    Variables,
    Word,
    merge_branches,
    unknown,
)
from minimoment.tools.runconfig.parse.grammar import Syntax

if TYPE_CHECKING:
    from tree_sitter import Node

#: Words that can stand before a command. `if`, `then` and the like only remain as words when a
#: syntax error has broken up their statement.
_KEYWORDS = {"if", "then", "else", "elif", "do", "{", "time", "exec"}
_KEYWORDS |= {"export", "local", "readonly", "declare", "env"}
_COMPOUND = {
    *("if_statement", "case_statement", "for_statement", "c_style_for_statement"),
    *("while_statement", "function_definition", "subshell", "compound_statement", "test_command"),
    "negated_command",
}


class ShellCommand(NamedTuple):
    words: list[Word]
    #: The watched environment variables that the command would get.
    variables: dict[str, Word]
    #: For a command inside `bash -c "..."`, the words before `bash`, such as `srun`.
    outer: Sequence[Word] = ()
    #: False for a command in a function that the script itself never calls.
    called: bool = True


class Script(NamedTuple):
    """A parsed shell script.

    Attributes:
        directives: Its `#SBATCH` lines.
        commands: Its commands, in the order in which they would run.
        stray_flags: The first word of each line of flags that the shell would not pass to the
            command above it. They are read as part of that command, as their author meant.
        unparsed_line: The first line of a condition or loop that has a syntax error, or 0. All of
            its branches were then followed, one after the other.
        unexported: The watched variables that the script sets and does not export.
        bad_line_ends: For each line that was read as a clean one although bash would not, how it
            ends: in a backslash with something after it, or in a carriage return.
    """

    file: str
    text: str
    directives: list[Word]
    commands: list[ShellCommand]
    stray_flags: list[Word]
    unparsed_line: int
    unexported: dict[str, Word]
    bad_line_ends: dict[int, str]


def parse_script(
    text: str, file: str, recorded_variables: Collection[str], *, crlf: bool = False
) -> Script:
    """Parse a script, and record which of `recorded_variables` each command would get."""
    directives = slurm.directives(text)
    slurm_variables = slurm.variables(slurm.read_allocation(directives, file))
    interpreter = _Interpreter(Syntax(text, file), recorded_variables, slurm_variables)
    interpreter.follow_top_level()
    # A pasted command is never run as it stands, so a missing backslash in it does no harm.
    is_pasted = not (text.startswith("#!") or file.endswith(".sh"))
    if is_pasted:
        interpreter.stray_flags.clear()
    interpreter.follow_uncalled_functions()
    return Script(
        file=file,
        text=text,
        directives=directives,
        commands=interpreter.commands,
        stray_flags=interpreter.stray_flags,
        unparsed_line=interpreter.unparsed_line,
        unexported=interpreter.unexported_variables(),
        bad_line_ends={} if is_pasted else _bad_line_ends(text, "\r" if crlf else ""),
    )


def _bad_line_ends(text: str, carriage_return: str) -> dict[int, str]:
    ends = {}
    for number, line in enumerate(text.split("\n")[:-1], 1):
        _, backslash, rest = line.rpartition("\\")
        continues = backslash and re.fullmatch(r"(\s+(#.*)?)?", rest)
        end = f"\\{rest}{carriage_return}" if continues else carriage_return
        if end not in ("", "\\") and not line.lstrip().startswith("#"):
            ends[number] = end
    return ends


class _Interpreter:
    """Walks a script's tree as bash would, and collects the commands without running them."""

    def __init__(self, syntax: Syntax, watched: Collection[str], given: dict[str, Word]) -> None:
        self._syntax = syntax
        self._watched = watched
        self._variables = Variables({name: (word,) for name, word in given.items()})
        self._functions: dict[str, tuple[Syntax, Node]] = {}
        self._called_functions: set[str] = set()
        #: The names of the exported variables. "*" stands for all, after `set -a`.
        self._exported: set[str] = set()
        self._local: set[str] = set()
        self._outer: Sequence[Word] = ()
        self._depth = 0
        self._called = True
        self._exited = False
        self.commands: list[ShellCommand] = []
        self.stray_flags: list[Word] = []
        self.unparsed_line = 0

    def follow_top_level(self) -> None:
        self._run(self._syntax.root.children)

    def follow_uncalled_functions(self) -> None:
        """Follow the functions that the script never calls, since a user may call them by name."""
        self._called = False
        self._exited = False
        for name in [name for name in self._functions if name not in self._called_functions]:
            _, body = self._functions[name]
            with self._scope(body):
                self._call_function(name, arguments=None)

    def unexported_variables(self) -> dict[str, Word]:
        scopes = self._variables.scopes
        return {
            name: scopes[name][0]
            for name in self._watched
            if scopes.get(name) and not self._is_exported(name)
        }

    def _is_exported(self, name: str) -> bool:
        return name in self._exported or "*" in self._exported

    @property
    def _expander(self) -> Expander:
        return Expander(self._syntax, self._variables)

    @contextmanager
    def _scope(self, node: Node) -> Iterator[dict[str, Value]]:
        """Open a nested scope, and yield the dict that collects the assignments made inside it."""
        if self._depth >= MAX_DEPTH:
            raise self._syntax.error(node, f"this passes the limit of {MAX_DEPTH} nested levels.")
        assigned: dict[str, Value] = {}
        self._depth += 1
        self._variables.scopes.maps.insert(0, assigned)
        yield assigned
        del self._variables.scopes.maps[0]
        self._depth -= 1

    def _run(self, nodes: Sequence[Node]) -> bool | None:
        """Follow a sequence of commands, and tell whether it succeeds."""
        outcome: bool | None = True
        operator = ""
        for statement, next_statement in pairwise(
            [*self._syntax.split_commands(nodes, _COMPOUND), []]
        ):
            if self._exited:
                break
            if not isinstance(statement, list) and statement.type not in _COMPOUND:
                operator = statement.type
                continue
            runs = {"&&": outcome, "||": negated(outcome)}.get(operator, True)
            first_node = statement[0][0] if isinstance(statement, list) else statement
            starts_subshell = not isinstance(next_statement, list) and next_statement.type in (
                "|",
                "|&",
                "&",
            )
            if runs is not False and (starts_subshell or operator in ("|", "|&")):
                with self._scope(first_node):  # It runs in a subshell.
                    self._follow(statement)
                outcome = None
            elif runs:
                outcome = self._follow(statement)
            elif runs is None:
                self._follow_branches(first_node, [partial(self._follow, statement)])
                outcome = None
            operator = ""
        return outcome

    def _follow_branches(
        self,
        node: Node,
        branches: Sequence[Callable[[], object]],
        optional: bool = True,
    ) -> None:
        """Follow every branch, of which the script takes one, or possibly none if `optional`."""
        outcomes: list[dict[str, Value]] = [{}] if optional else []
        for follow in branches:
            with self._scope(node) as assigned:
                follow()
            outcomes.append(assigned)
        scopes = self._variables.scopes
        names = {name for assigned in outcomes for name in assigned}
        self._variables.count_expansion(len(names) * len(outcomes), self._syntax, node)
        for name in names:
            before, after = scopes.get(name), [assigned.get(name) for assigned in outcomes]
            if before is None and self._tests_for_unset(name, node):
                after = [value for value in after if value is not None]
            scopes[name] = merge_branches(before, after)
            self._variables.count_expansion(
                len(self._variables.text(name) or ""), self._syntax, node
            )

    def _tests_for_unset(self, name: str, node: Node) -> bool:
        """Whether a branch only gives a variable its default, as `[ -z "$N" ] && N=4` does."""
        text, start = self._syntax.text, node.start_byte
        nearby = text[
            max(text.rfind("\n", max(start - 200, 0), start), start - 200, 0) : start + 200
        ]
        first_line = nearby.strip().partition("\n")[0]
        return bool(re.search(rf'-z +"?\$\{{?{re.escape(name)}\b', first_line))

    def _follow(self, statement: list[list[Node]] | Node) -> bool | None:
        """Follow one statement, and tell whether it succeeds."""
        if isinstance(statement, list):
            return self._follow_simple_command(
                statement[0][0], self._expander.expand_command(statement)
            )
        source, body = self._syntax.source(statement), statement.child_by_field_name("body")
        match statement.type:
            case "test_command":
                simple = not re.search(r"&&|\|\||[<>]", source)
                words = self._expander.expand_nodes(statement.children) if simple else []
                return succeeds(words) if words else None
            case "negated_command":
                with self._scope(statement):
                    return negated(self._run(statement.children[1:]))
            case "compound_statement" if source.startswith("(("):
                self._make_unknown(
                    re.findall(r"(\w+) *(?:[-+*/%]?=(?!=)|\+\+|--)", source[:200]), statement
                )
            case "compound_statement" | "subshell":
                with self._scope(statement) as assigned:
                    outcome = self._run(statement.children[1:-1])
                if statement.type != "subshell":
                    self._variables.scopes.update(assigned)
                return outcome
            case "function_definition" if body:
                name = re.sub(r"^function\s+", "", source[:200]).partition("(")[0].split()[:1]
                self._functions["".join(name)] = self._syntax, body
            case "if_statement":
                self._follow_if(statement)
            case "case_statement":
                self._follow_case(statement)
            case _ if body:
                self._follow_loop(statement, body)
        return None

    def _follow_if(self, node: Node) -> None:
        clauses = [child for child in node.children if child.type.endswith("_clause")]
        first_clause = [child for child in node.children[:-1] if not child.type.endswith("_clause")]
        possible_branches: list[Callable[[], object]] = []
        for nodes in (first_clause, *(clause.children for clause in clauses)):
            then = next((index for index, child in enumerate(nodes) if child.type == "then"), 0)
            condition = self._run(nodes[1:then])
            if condition is not False:
                possible_branches.append(partial(self._run, nodes[then + 1 :]))
            if condition:
                return self._follow_branches(node, possible_branches, optional=False)
        return self._follow_branches(node, possible_branches)

    def _follow_case(self, node: Node) -> None:
        subject = self._expander.expand_nodes(node.children_by_field_name("value"))
        subject_text = (
            "".join(word.text for word in subject)
            if all(word.certain for word in subject)
            else None
        )
        possible_branches: list[Callable[[], object]] = []
        for item in (child for child in node.children if child.type == "case_item"):
            labels = item.children_by_field_name("value")
            patterns = [self._syntax.source(label).strip("\"'")[:200] for label in labels]
            is_decidable = subject_text is not None and not any(
                "$" in pattern for pattern in patterns
            )
            matches = any(
                pattern == "*" or (is_decidable and fnmatchcase(subject_text or "", pattern))
                for pattern in patterns
            )
            if matches or not is_decidable:
                possible_branches.append(
                    partial(self._run, [child for child in item.children if child not in labels])
                )
            if matches:
                return self._follow_branches(node, possible_branches, optional=False)
        return self._follow_branches(node, possible_branches)

    def _follow_loop(self, node: Node, body: Node) -> None:
        """Follow a loop's body once, as an optional branch. A `for` variable becomes doubtful."""
        if variable := node.child_by_field_name("variable"):
            items = self._expander.expand_nodes(node.children_by_field_name("value"))
            name = self._syntax.source(variable)
            self._make_unknown([name], node)
            if items:
                self._variables.scopes[name] = merge_branches(
                    None, [(item,) for item in items[:100]]
                )
        else:
            header = self._syntax.text[node.start_byte : body.start_byte][:200]
            self._make_unknown(re.findall(r"(\w+)=(?!=)", header), node)
        self._follow_branches(node, [partial(self._run, body.children[1:-1])])

    def _make_unknown(self, names: Sequence[str], node: Node) -> None:
        for name in names:
            self._variables.scopes[name] = (Word(unknown(f"$(({name}))"), self._syntax.line(node)),)

    def _follow_simple_command(self, node: Node, words: list[Word]) -> bool | None:
        """Follow a command of the form `KEYWORD... NAME=VALUE... PROGRAM ARGUMENT...`."""
        leading = list(takewhile(lambda word: word.text in _KEYWORDS, words))
        keywords = {word.text for word in leading}
        if keywords & {"then", "else", "elif", "do"} and not self.unparsed_line:
            self.unparsed_line = words[0].line
        assigned, words = self._take_assignments(node, words[len(leading) :], keywords)
        if not words:
            self._variables.scopes.update(assigned)
            return True
        if words[0].text.startswith("--") and self.commands:
            self.stray_flags.append(words[0])
            self.commands[-1].words.extend(word.unmarked() for word in words)
        elif not self._apply_builtin(node, words):
            self._run_with_environment(node, words, assigned)
        return succeeds(words)

    def _take_assignments(
        self, node: Node, words: list[Word], keywords: set[str]
    ) -> tuple[dict[str, Value], list[Word]]:
        """The assignments at the start of a command, and the words that follow them."""
        is_declaration = bool(keywords & {"export", "local", "readonly", "declare"})
        assigned: dict[str, Value] = {}
        for index, word in enumerate(words):
            match = ASSIGNMENT.fullmatch(word.text)
            if match:
                name, appends, value = match.groups()
                before = (self._variables.text(name) or "") if appends else ""
                self._variables.count_expansion(len(before), self._syntax, node)
                assigned[name] = (Word(before + value, word.line),)
            elif not is_declaration:
                return assigned, words[index:]
        if is_declaration:
            names = {word.text.partition("=")[0] for word in words}
            if "export" in keywords or "-x" in names:
                self._exported |= names
            if "local" in keywords:
                self._local |= names
        return assigned, []

    def _run_with_environment(
        self, node: Node, words: list[Word], environment: dict[str, Value]
    ) -> None:
        """Follow `NAME=VALUE command`, whose assignments hold for that command only."""
        exported_before = self._exported
        self._exported = exported_before | environment.keys()
        with self._scope(node) as assigned:
            assigned |= environment
            self._run_command(node, words)
        self._exported = exported_before | (self._exported - environment.keys())
        runs_in_this_shell = words[0].text in (*self._functions, "eval")
        if runs_in_this_shell:
            for name, value in assigned.items():
                if name not in environment:
                    self._variables.scopes[name] = value

    def _apply_builtin(self, node: Node, words: list[Word]) -> bool:
        """Apply a builtin that changes variables or exits. Returns False for any other command."""
        scopes, names = self._variables.scopes, [word.text for word in words[1:]]
        match words[0].text:
            case "unset":
                scopes.update(dict.fromkeys(names, ()))
            case "read" | "let":
                self._make_unknown(
                    [match[0] for name in names if (match := re.match(r"\w+", name))], node
                )
            case "shift" if "@" in scopes:
                scopes["@"] = scopes["@"][int(names[0][:9]) if "".join(names).isdecimal() else 1 :]
            case "set" if any(re.fullmatch(r"-\w*a\w*|allexport", name) for name in names):
                self._exported.add("*")
            case "exit" if not self._depth and self.commands:
                self._exited = True
            case _:
                return False
        return True

    def _run_command(self, node: Node, words: list[Word]) -> None:
        """Follow a function, `eval` or `bash -c`. Record any other command."""
        program = words[0].text
        shell_index = _find_inline_shell(words)
        if program in self._functions:
            self._call_function(program, tuple(words[1:]))
        elif program == "eval" and words[1:]:
            script = Word(" ".join(word.text for word in words[1:]), words[1].line)
            self._run_nested_script(node, script, self._outer)
        elif shell_index is not None:
            outer = [*self._outer, *words[:shell_index]]
            self._run_nested_script(node, words[shell_index + 2], outer)
        else:
            environment = {}
            for name in self._watched:
                text = self._variables.text(name)
                if text and self._is_exported(name):
                    environment[name] = Word(text, self._variables.scopes[name][0].line).unmarked()
            unmarked = [word.unmarked() for word in words]
            self.commands.append(ShellCommand(unmarked, environment, self._outer, self._called))

    def _call_function(self, name: str, arguments: Value | None) -> None:
        self._called_functions.add(name)
        caller_syntax, caller_locals = self._syntax, self._local
        self._syntax, body = self._functions[name]
        self._local = {"@"}
        self._variables.count_expansion(100 + body.end_byte - body.start_byte, self._syntax, body)
        with self._scope(body) as assigned:
            if arguments is not None:
                assigned["@"] = arguments
            self._run([body])
        for variable, value in assigned.items():
            if variable not in self._local:
                self._variables.scopes[variable] = value
        self._syntax, self._local = caller_syntax, caller_locals

    def _run_nested_script(self, node: Node, script: Word, outer: Sequence[Word]) -> None:
        """Parse and follow the text that is passed to `eval` or `bash -c`."""
        self._variables.count_expansion(1000 + len(script.text), self._syntax, node)
        caller_syntax, caller_outer = self._syntax, self._outer
        self._syntax = Syntax(script.text, caller_syntax.file, caller_syntax, script.line)
        self._outer = outer
        self._run(self._syntax.root.children)
        self._syntax, self._outer = caller_syntax, caller_outer


def _find_inline_shell(words: list[Word]) -> int | None:
    """The index of `bash` in a command that contains `bash -c SCRIPT`."""
    for index, word in enumerate(words[:-2]):
        is_shell = re.fullmatch(r"(\S*/)?(ba|z)?sh", word.text)
        if is_shell and re.fullmatch(r"-\w*c", words[index + 1].text):
            return index
    return None
