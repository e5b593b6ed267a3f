"""The only module that reads the call stack or asks the garbage collector for objects.

Some libraries pass an optimizer no argument and set no attribute that shows what they are doing.
The functions here answer a few questions about the callers instead. Use an explicit argument
wherever the caller can give one, and add each new use to this table. The file that asks gives the
reason and links the upstream code. "(gc)" marks a search of the garbage collector's objects.

| Who asks                 | Question                                    | Effect                 |
|--------------------------|---------------------------------------------|------------------------|
| torch/engines/deepspeed  | Is this DeepSpeed's start-up step?          | changes the step (1)   |
| torch/engines/dtensor    | Is it that of torch.distributed.checkpoint? | changes the step (1)   |
| torch/callers/scalers    | Is Lightning asking about loss scaling?     | changes the step (2)   |
| torch/engines/ddp        | Which DDP module has these tensors? (gc)    | changes the step (3)   |
| torch/engines/fsdp1      | Which FSDP1 module has them? (gc)           | changes the step (4)   |
| torch/callers/autograd   | Is this pass inside a checkpoint's pass?    | changes the step (5)   |
| paddle/backward          | The same, for Paddle's `recompute`          | changes the step (5)   |
| torch/engines/deepspeed  | Is DeepSpeed driving this pass or step?     | refuses (6)            |
| torch/callers/accelerate | Is Accelerate replacing the optimizer?      | refuses                |
| paddle/engines           | Is Paddle's sharding stage 3 calling?       | refuses                |
| torch/callers/trainers   | Does the calling Trainer clip gradients?    | warns                  |
| torch/callers/trainers   | Which Hugging Face Trainer is calling?      | only `watch` uses it   |
| torch/engines/deepspeed  | Which engines exist (gc)? Is a loss scaled? | only `watch` uses it   |
| tools/watch              | Which models and optimizers exist? (gc)     | only `watch` uses it   |
| tools/plan/from_trainer  | Which other models exist? (gc)              | counts their weights   |
| tools/dry_run            | Is the script asking, or a library?         | pretends a GPU to it   |
| trainers/running         | Which frames of a traceback are ours?       | shortens the traceback |

1. The step allocates the state, and changes no weight and no step count.
2. Lightning unscales the gradients before the step. Otherwise the kernels unscale them.
3. For Muon only: the ranks divide the matrices among them, and exchange the results.
4. The module gives the parameters' shapes and roles. It is searched for only without `model=`.
5. For `step_in_backward()` only: the end of an inner pass is not taken for the end of the pass.
6. `max_grad_norm` and `step_in_backward()` are refused.
"""

import gc
import sys
from collections.abc import Collection, Iterator
from types import FrameType, TracebackType
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Caller(NamedTuple):
    """The names of a running function and of its module."""

    module: str
    function: str


def direct_caller() -> Caller:
    """The caller of the function that calls this. For a property, it is the code that reads it."""
    frame = sys._getframe(2)
    return Caller(_module_name(frame), frame.f_code.co_name)


def called_from(package: str, function: str | None = None) -> bool:
    """Whether any caller is in this package or module, and has the name `function` if given."""
    for module, frame in _frames():
        in_package = f"{module}.".startswith(f"{package}.")
        if in_package and (function is None or function == frame.f_code.co_name):
            return True
    return False


def count_running_calls(function: str, modules: Collection[str]) -> int:
    """How many callers have the name `function` and are defined in one of these modules."""
    return sum(
        module in modules and frame.f_code.co_name == function for module, frame in _frames()
    )


def caller_variables(variable: str, modules: Collection[str]) -> Iterator[object]:
    """The value of a local variable in each caller from these modules, innermost first.

    The value is None for a caller without that variable. Reading a function's locals keeps all of
    them alive for longer, so no other module's are read.
    """
    for module, frame in _frames():
        if module in modules:
            yield frame.f_locals.get(variable)


def calling_objects(*modules: str) -> Iterator[object]:
    """The `self` of each caller from these modules, innermost first. A plain function has None."""
    return caller_variables("self", modules)


def live_instances(cls: type[T]) -> list[T]:
    """Every instance of this class that the garbage collector tracks. The search is slow."""
    # isinstance() would ask each object for its `__class__`, which runs the code of lazy proxies.
    return [candidate for candidate in gc.get_objects() if issubclass(type(candidate), cls)]


def trim_traceback(
    traceback: TracebackType | None, modules: Collection[str]
) -> TracebackType | None:
    """The traceback from its first entry that is outside these modules."""
    while traceback and _module_name(traceback.tb_frame) in modules:
        traceback = traceback.tb_next
    return traceback


def _frames() -> Iterator[tuple[str, FrameType]]:
    """The frames on the call stack, innermost first, each with the name of its module."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield _module_name(frame), frame
        frame = frame.f_back


def _module_name(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""
