"""The commands that a shell script would run, as words with their lines. Nothing is run.

It follows assignments, conditions, loops, functions, subshells, `eval` and `bash -c`. Where only a
run would tell which branch is taken, all are followed, and the values that differ become doubtful.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from minimoment.tools.runconfig.parse.conditions import negated, succeeds
from minimoment.tools.runconfig.parse.grammar import Syntax
from minimoment.tools.runconfig.parse.words import (
    ASSIGNMENT,
    DEEPEST,
    Expander,
    Value,
    Variables,
    Word,
    either,
    unknown,
)

if TYPE_CHECKING:
    from tree_sitter import Node

#: Words that come before a command. Those of `if` and its like are left by a syntax error.
_KEYWORDS = {"if", "then", "else", "elif", "do", "{", "time", "exec"}
_KEYWORDS |= {"export", "local", "readonly", "declare", "env"}
_COMPOUND = {
    *("if_statement", "case_statement", "for_statement", "c_style_for_statement"),
    *("while_statement", "function_definition", "subshell", "compound_statement", "test_command"),
    "negated_command",
}


class ShellCommand(NamedTuple):
    """`variables` are the watched ones that it would get. `outer` starts its `bash -c`."""

    words: list[Word]
    variables: dict[str, Word]
    outer: Sequence[Word] = ()
    #: False in a function that the script itself never calls.
    called: bool = True


class ShellScript:
    """Its `commands` in the order that they would run.

    Attributes:
        strays: The first word of each line of flags that the shell would not pass to the command
            above it. They are read as part of that command, since that is what their author meant.
        unparsed: The first line of a condition or loop that has a syntax error, or 0. All its
            branches were then followed, one after the other.
        unexported: The watched variables that a command would not get, for want of `export`.
    """

    def __init__(
        self, text: str, file: str, watched: Collection[str], given: dict[str, Word]
    ) -> None:
        self._syntax, self._watched = Syntax(text, file), watched
        self._variables = Variables({name: (word,) for name, word in given.items()})
        self._functions: dict[str, tuple[Syntax, Node]] = {}
        self._used: set[str] = set()
        self._exported: set[str] = set()
        self._local: set[str] = set()
        self._outer: Sequence[Word] = ()
        self._depth, self._called, self._ended = 0, True, False
        self.commands: list[ShellCommand] = []
        self.strays: list[Word] = []
        self.unparsed = 0
        self._run(self._syntax.root.children)
        if not (text.startswith("#!") or file.endswith(".sh")):  # Pasted, so never run as it is
            self.strays.clear()
        self._called = self._ended = False  # Such a function may be called by name, from outside.
        for name in [name for name in self._functions if name not in self._used]:
            with self._scope(self._functions[name][1]):
                self._call(name, None)
        scopes = self._variables.scopes
        self.unexported = {
            name: scopes[name][0]
            for name in watched
            if scopes.get(name) and not self._exported & {name, "*"}
        }

    @property
    def _expander(self) -> Expander:
        return Expander(self._syntax, self._variables)

    @contextmanager
    def _scope(self, node: Node) -> Iterator[dict[str, Value]]:
        """What is assigned inside goes to a dictionary of its own."""
        if self._depth >= DEEPEST:
            raise self._syntax.error(node, f"this passes the limit of {DEEPEST} nested levels.")
        assigned: dict[str, Value] = {}
        self._depth += 1
        self._variables.scopes.maps.insert(0, assigned)
        yield assigned
        del self._variables.scopes.maps[0]
        self._depth -= 1

    def _run(self, nodes: Sequence[Node]) -> bool | None:
        """Follow a sequence of commands, and tell whether it succeeds."""
        outcome: bool | None = True
        joint = ""
        for phrase, after in pairwise([*self._syntax.phrases(nodes, _COMPOUND), []]):
            if self._ended:
                break
            if not isinstance(phrase, list) and phrase.type not in _COMPOUND:
                joint = phrase.type
                continue
            runs = {"&&": outcome, "||": negated(outcome)}.get(joint, True)
            first = phrase[0][0] if isinstance(phrase, list) else phrase
            forks = not isinstance(after, list) and after.type in ("|", "|&", "&")
            if runs is not False and (forks or joint in ("|", "|&")):
                with self._scope(first):  # It runs in a subshell.
                    self._follow(phrase)
                outcome = None
            elif runs:
                outcome = self._follow(phrase)
            elif runs is None:
                self._branch(first, [partial(self._follow, phrase)])
                outcome = None
            joint = ""
        return outcome

    def _branch(
        self,
        node: Node,
        branches: Sequence[Callable[[], object]],
        optional: bool = True,
    ) -> None:
        """Follow branches of which one is taken, or none if they are `optional`."""
        outcomes: list[dict[str, Value]] = [{}] if optional else []
        for follow in branches:
            with self._scope(node) as assigned:
                follow()
            outcomes.append(assigned)
        scopes = self._variables.scopes
        names = {name for assigned in outcomes for name in assigned}
        self._variables.spend(len(names) * len(outcomes), self._syntax, node)
        for name in names:
            before, after = scopes.get(name), [assigned.get(name) for assigned in outcomes]
            if before is None and self._tests_for_unset(name, node):
                after = [value for value in after if value is not None]
            scopes[name] = either(before, after)
            self._variables.spend(len(self._variables.text(name) or ""), self._syntax, node)

    def _tests_for_unset(self, name: str, node: Node) -> bool:
        """Whether a branch only gives a variable its default, as `[ -z "$N" ] && N=4` does."""
        text, at = self._syntax.text, node.start_byte
        line = text[max(text.rfind("\n", max(at - 200, 0), at), at - 200, 0) : at + 200]
        first = line.strip().partition("\n")[0]
        return bool(re.search(rf'-z +"?\$\{{?{re.escape(name)}\b', first))

    def _follow(self, phrase: list[list[Node]] | Node) -> bool | None:
        if isinstance(phrase, list):
            return self._command(phrase[0][0], self._expander.all(phrase))
        source, body = self._syntax.source(phrase), phrase.child_by_field_name("body")
        match phrase.type:
            case "test_command":
                simple = not re.search(r"&&|\|\||[<>]", source)
                words = self._expander.within(phrase.children) if simple else []
                return succeeds(words) if words else None
            case "negated_command":
                with self._scope(phrase):
                    return negated(self._run(phrase.children[1:]))
            case "compound_statement" if source.startswith("(("):
                self._forget(re.findall(r"(\w+) *(?:[-+*/%]?=(?!=)|\+\+|--)", source[:200]), phrase)
            case "compound_statement" | "subshell":
                with self._scope(phrase) as assigned:
                    outcome = self._run(phrase.children[1:-1])
                if phrase.type != "subshell":
                    self._variables.scopes.update(assigned)
                return outcome
            case "function_definition" if body:
                name = re.sub(r"^function\s+", "", source[:200]).partition("(")[0].split()[:1]
                self._functions["".join(name)] = self._syntax, body
            case "if_statement":
                self._follow_if(phrase)
            case "case_statement":
                self._follow_case(phrase)
            case _ if body:
                self._follow_loop(phrase, body)
        return None

    def _follow_if(self, node: Node) -> None:
        clauses = [child for child in node.children if child.type.endswith("_clause")]
        own = [child for child in node.children[:-1] if not child.type.endswith("_clause")]
        open_: list[Callable[[], object]] = []
        for nodes in (own, *(clause.children for clause in clauses)):
            then = next((at for at, child in enumerate(nodes) if child.type == "then"), 0)
            holds = self._run(nodes[1:then])
            if holds is not False:
                open_.append(partial(self._run, nodes[then + 1 :]))
            if holds:
                return self._branch(node, open_, optional=False)
        return self._branch(node, open_)

    def _follow_case(self, node: Node) -> None:
        subject = self._expander.within(node.children_by_field_name("value"))
        known = "".join(word.text for word in subject) if all(w.certain for w in subject) else None
        open_: list[Callable[[], object]] = []
        for item in (child for child in node.children if child.type == "case_item"):
            labels = item.children_by_field_name("value")
            patterns = [self._syntax.source(label).strip("\"'")[:200] for label in labels]
            plain = known is not None and not any("$" in pattern for pattern in patterns)
            matches = any(p == "*" or (plain and fnmatchcase(known or "", p)) for p in patterns)
            if matches or not plain:
                open_.append(partial(self._run, [c for c in item.children if c not in labels]))
            if matches:
                return self._branch(node, open_, optional=False)
        return self._branch(node, open_)

    def _follow_loop(self, node: Node, body: Node) -> None:
        """Its body counts as a branch, and the variable of a `for` has any of its values."""
        if variable := node.child_by_field_name("variable"):
            items = self._expander.within(node.children_by_field_name("value"))
            name = self._syntax.source(variable)
            self._forget([name], node)
            if items:
                self._variables.scopes[name] = either(None, [(item,) for item in items[:100]])
        else:
            header = self._syntax.text[node.start_byte : body.start_byte][:200]
            self._forget(re.findall(r"(\w+)=(?!=)", header), node)
        self._branch(node, [partial(self._run, body.children[1:-1])])

    def _forget(self, names: Sequence[str], node: Node) -> None:
        for name in names:
            self._variables.scopes[name] = (Word(unknown(f"$(({name}))"), self._syntax.line(node)),)

    def _command(self, node: Node, words: list[Word]) -> bool | None:
        """Apply a simple command's assignments, and follow or keep the rest of it."""
        start, assigned = 0, {}
        while start < len(words) and words[start].text in _KEYWORDS:
            start += 1
        keywords = {word.text for word in words[:start]}
        if keywords & {"then", "else", "elif", "do"} and not self.unparsed:
            self.unparsed = words[0].line
        declares = keywords & {"export", "local", "readonly", "declare"}
        rest = words[start:]
        for word in words[start:]:
            if found := ASSIGNMENT.fullmatch(word.text):
                before = (self._variables.text(found[1]) or "") if found[2] else ""
                self._variables.spend(len(before), self._syntax, node)
                assigned[found[1]] = (Word(before + found[3], word.line),)
            elif not declares:
                break
            start += 1
        names = {word.text.partition("=")[0] for word in rest} if declares else set()
        self._exported |= names if "export" in keywords or "-x" in names else set()
        self._local |= names if "local" in keywords else set()
        if not (words := words[start:]):
            self._variables.scopes.update(assigned)
            return True
        if words[0].text.startswith("--") and self.commands:
            self.strays.append(words[0])
            self.commands[-1].words.extend(word.unmarked() for word in words)
        elif not self._builtin(node, words):
            exported, self._exported = self._exported, self._exported | assigned.keys()
            with self._scope(node) as inside:
                inside |= assigned
                self._start(node, words)
            self._exported = exported | (self._exported - assigned.keys())
            if words[0].text in (*self._functions, "eval"):
                self._variables.scopes.update(
                    {k: v for k, v in inside.items() if k not in assigned}
                )
        return succeeds(words)

    def _builtin(self, node: Node, words: list[Word]) -> bool:
        scopes, names = self._variables.scopes, [word.text for word in words[1:]]
        match words[0].text:
            case "unset":
                scopes.update(dict.fromkeys(names, ()))
            case "read" | "let":
                self._forget(
                    [found[0] for name in names if (found := re.match(r"\w+", name))], node
                )
            case "shift" if "@" in scopes:
                scopes["@"] = scopes["@"][int(names[0][:9]) if "".join(names).isdecimal() else 1 :]
            case "set" if any(re.fullmatch(r"-\w*a\w*|allexport", name) for name in names):
                self._exported.add("*")
            case "exit" if not self._depth and self.commands:
                self._ended = True
            case _:
                return False
        return True

    def _start(self, node: Node, words: list[Word]) -> None:
        texts = [word.text for word in words]
        shells = (
            at + 2
            for at, text in enumerate(texts[:-2])
            if re.fullmatch(r"(\S*/)?(ba|z)?sh", text) and re.fullmatch(r"-\w*c", texts[at + 1])
        )
        if texts[0] in self._functions:
            self._call(texts[0], tuple(words[1:]))
        elif texts[0] == "eval" and words[1:]:
            self._include(node, Word(" ".join(texts[1:]), words[1].line), self._outer)
        elif at := next(shells, 0):
            self._include(node, words[at], [*self._outer, *words[: at - 2]])
        else:
            seen = {
                name: Word(text, self._variables.scopes[name][0].line).unmarked()
                for name in self._watched
                if self._exported & {name, "*"} and (text := self._variables.text(name))
            }
            plain = [word.unmarked() for word in words]
            self.commands.append(ShellCommand(plain, seen, self._outer, self._called))

    def _call(self, name: str, arguments: Value | None) -> None:
        self._used.add(name)
        outside = self._syntax, self._local
        (self._syntax, body), self._local = self._functions[name], {"@"}
        self._variables.spend(100 + body.end_byte - body.start_byte, self._syntax, body)
        with self._scope(body) as assigned:
            assigned |= {} if arguments is None else {"@": arguments}
            self._run([body])
        self._variables.scopes.update({k: v for k, v in assigned.items() if k not in self._local})
        self._syntax, self._local = outside

    def _include(self, node: Node, script: Word, outer: Sequence[Word]) -> None:
        self._variables.spend(1000 + len(script.text), self._syntax, node)
        outside = self._syntax, self._outer
        self._syntax = Syntax(script.text, self._syntax.file, self._syntax, script.line)
        self._outer = outer
        self._run(self._syntax.root.children)
        self._syntax, self._outer = outside
