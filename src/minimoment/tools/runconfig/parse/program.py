"""Collects the constants that a Python script spells out. Nothing is run or imported."""

import ast
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from minimoment.core.errors import InputError
from minimoment.tools.runconfig.origins import Origin, Sourced

#: What a statement depends on: nothing, one of the script's options, or something else.
Condition = Literal["none", "option", "other"]


class Statement(NamedTuple):
    """A call, or an assignment to an attribute.

    Attributes:
        target: What is called, or whose attribute is assigned, as in "Model.from_pretrained".
        constants: The keywords or the attribute that get a constant.
        keywords: All of a call's keywords. None stands for `**`.
    """

    origin: Origin
    target: str
    constants: dict[str, Sourced]
    keywords: set[str | None]
    condition: Condition


class Program(NamedTuple):
    """What a script shows without being run.

    Attributes:
        imports: The top-level package that each imported name comes from.
        unread: The options that it defines, and never reads as an attribute.
        methods: Where each name of a method is defined.
        defaults: The constant defaults of its argparse options and dataclass fields.
    """

    file: str
    imports: dict[str, Sourced]
    unread: set[str]
    methods: dict[str, Origin]
    defaults: dict[str, Sourced]
    statements: list[Statement]

    def package_of(self, name: str) -> str | None:
        return self.imports[name].value if name in self.imports else None


def parse_program(text: str, file: str) -> Program:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about the user's code.
            return _Collector(ast.parse(text), file).collect()
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise InputError(f"{file} cannot be parsed as Python: {error}.") from None


class _Collector:
    def __init__(self, tree: ast.Module, file: str) -> None:
        self._tree = tree
        self._file = file
        self._nodes = list(ast.walk(tree))
        names = (node for node in self._nodes if isinstance(node, ast.Name))
        bindings = Counter(name.id for name in names if isinstance(name.ctx, ast.Store))
        self._parameters = {node.arg for node in self._nodes if isinstance(node, ast.arg)}
        bindings.update(self._parameters)
        #: The value of each variable that is bound only once.
        self._variables = {
            target.id: node.value
            for node in self._nodes
            if isinstance(node, ast.Assign)
            for target in node.targets
            if isinstance(target, ast.Name) and bindings[target.id] == 1
        }

    def collect(self) -> Program:
        imports: dict[str, Sourced] = {}
        methods: dict[str, Origin] = {}
        options: dict[str, ast.expr | None] = {}
        for node in self._nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    module = getattr(node, "module", None) or alias.name
                    name = alias.asname or alias.name
                    imports[name] = Sourced(module.partition(".")[0], self._origin(node, name))
            elif isinstance(node, ast.ClassDef):
                for member in node.body:
                    if isinstance(member, ast.FunctionDef):
                        methods[member.name] = self._origin(member, member.name)
                    elif isinstance(member, ast.AnnAssign):
                        options[ast.unparse(member.target)] = _default_of(member.value)
            elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(".add_argument"):
                for flag in re.findall(r"'--([\w-]+)'", " ".join(map(ast.unparse, node.args)))[:1]:
                    options[flag.replace("-", "_")] = _default_of(node)
        self._parameters |= options.keys()
        statements = list(self._statements(self._tree, "none"))
        unread = options.keys() - {getattr(node, "attr", None) for node in self._nodes}
        return Program(self._file, imports, unread, methods, self._constants(options), statements)

    def _statements(self, node: ast.AST, condition: Condition) -> Iterator[Statement]:
        if isinstance(node, ast.Call):
            target = ast.unparse(node.func)
            given = {keyword.arg: keyword.value for keyword in node.keywords if keyword.arg}
            keywords = {keyword.arg for keyword in node.keywords}
            origin = self._origin(node, target[-60:])
            yield Statement(origin, target, self._constants(given), keywords, condition)
        elif isinstance(node, ast.Assign) and isinstance(place := node.targets[0], ast.Attribute):
            constants = self._constants({place.attr: node.value})
            origin = self._origin(node, place.attr)
            yield Statement(origin, ast.unparse(place.value), constants, set(), condition)
        elif isinstance(node, ast.If | ast.IfExp):
            words = re.findall(r"\w+", ast.unparse(node.test))
            if any(word in self._parameters or word.endswith("args") for word in words):
                condition = "option"
            elif condition == "none" and "__name__" not in words:
                condition = "other"
        for child in ast.iter_child_nodes(node):
            yield from self._statements(child, condition)

    def _constants(self, nodes: dict[str, Any]) -> dict[str, Sourced]:
        return {
            name: Sourced(value, self._origin(node, name))
            for name, node in nodes.items()
            if node and (value := self._constant(node)) is not None
        }

    def _constant(self, node: ast.expr) -> Any:
        """None if it is not one."""
        if isinstance(node, ast.Name):
            node = self._variables.get(node.id, node)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "torch":
            return node.attr
        try:
            return ast.literal_eval(node)
        except (ValueError, TypeError):
            return None

    def _origin(self, node: ast.stmt | ast.expr, key: str) -> Origin:
        return Origin("file", key, self._file, node.lineno)


def _default_of(node: ast.expr | None) -> ast.expr | None:
    """The default in `field(default=...)` or `add_argument(...)`, or else the node itself."""
    if isinstance(node, ast.Call):
        return next((keyword.value for keyword in node.keywords if keyword.arg == "default"), None)
    return node
