"""What `describe()` returns."""

from dataclasses import dataclass

from minimoment.kernels.formats import Format
from minimoment.step.parameters import ParameterInfo


@dataclass(frozen=True)
class ParameterDescription:
    """One parameter: its role, what shares a v, how many v there are, and its whole state.

    Attributes:
        matrices: How many matrices in it Muon orthogonalises. With 0, it gets Adam's update.
    """

    name: str
    shape: tuple[int, ...]
    role: str
    rule: str
    blocks: int
    state_bytes: int
    matrices: int = 0

    @property
    def update(self) -> str:
        """Its update rule, for a table."""
        if self.matrices > 1:
            return f"Muon x {self.matrices}"
        return "Muon" if self.matrices else "Adam"


def describe_parameter(info: ParameterInfo, form: Format | None) -> ParameterDescription:
    """`form` is None for a parameter that has no state."""
    role, blocks = info.role, info.blocks
    size = form.state_bytes(blocks, role.numel) if form else 0
    matrices = role.view.stacks * max(len(role.parts), 1) if info.muon else 0
    return ParameterDescription(
        info.name, role.shape, role.kind, blocks.label, blocks.count, size, matrices
    )


class Description(tuple[ParameterDescription, ...]):
    """A row for each parameter. It prints as a table."""

    @property
    def state_bytes(self) -> int:
        """The state of all parameters, as one process would hold it."""
        return sum(row.state_bytes for row in self)

    def __repr__(self) -> str:
        lines = [["parameter", "shape", "role", "one v for each", "blocks", "state bytes"]]
        for row in self:
            shape = " x ".join(map(str, row.shape)) or "scalar"
            sizes = f"{row.blocks:,}", f"{row.state_bytes:,}"
            lines.append([row.name, shape, row.role, row.rule, *sizes])
        blocks = sum(row.blocks for row in self)
        lines.append(["total", "", "", "", f"{blocks:,}", f"{self.state_bytes:,}"])
        if any(row.matrices for row in self):
            for line, cell in zip(lines, ["update", *(r.update for r in self), ""], strict=True):
                line.insert(3, cell)
        align = ["<"] * (len(lines[0]) - 2) + [">", ">"]  # The last two columns are numbers.
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map("{:{}{}}".format, line, align, widths)) for line in lines)
