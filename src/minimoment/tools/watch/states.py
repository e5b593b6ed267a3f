"""The states of a `Watch`. Only the methods of `WatchState` change them.

There are three independent variables. A backward pass can run inside a step (in a closure), a step
inside a backward pass (in a hook), and a watch that has failed must still notice each step's end.

    Status          MEASURING --fail--> FAILED
                    MEASURING or FAILED --remove--> REMOVED

    BackwardPhase   IDLE --enter_backward--> RUNNING --exit_backward--> IDLE

    StepPhase       IDLE --enter_optimizer_step--> IN_OPTIMIZER --exit_step--> IDLE
                    IDLE or IN_OPTIMIZER --enter_wrapper_step--> IN_WRAPPER --exit_step--> IDLE
"""

from dataclasses import dataclass
from enum import Enum, auto


class Status(Enum):
    #: The normal state.
    MEASURING = auto()
    #: The watch's own code has raised on this rank, which measures nothing more. It still joins
    #: each step's all-reduce, or the other ranks would hang. All ranks stop at the next check.
    FAILED = auto()
    #: The watch does nothing more.
    REMOVED = auto()


class BackwardPhase(Enum):
    #: A gradient that appears here is from `torch.autograd.grad`, and no optimizer will get it.
    IDLE = auto()
    #: Inside the outermost call of `torch.autograd.backward`.
    RUNNING = auto()


class StepPhase(Enum):
    #: Between two optimizer steps.
    IDLE = auto()
    #: Inside `optimizer.step()`. The step ends when that returns.
    IN_OPTIMIZER = auto()
    #: Inside the `step()` of a wrapper: a `GradScaler`, or DeepSpeed's optimizer. The step ends
    #: when the wrapper returns, whether it called the optimizer once, once for each partition, or
    #: not at all because of an overflow.
    IN_WRAPPER = auto()


@dataclass
class WatchState:
    status: Status = Status.MEASURING
    backward: BackwardPhase = BackwardPhase.IDLE
    step: StepPhase = StepPhase.IDLE

    def fail(self) -> None:
        if self.status is Status.MEASURING:
            self.status = Status.FAILED

    def remove(self) -> None:
        self.status = Status.REMOVED

    def enter_backward(self) -> None:
        self.backward = BackwardPhase.RUNNING

    def exit_backward(self) -> None:
        self.backward = BackwardPhase.IDLE

    def enter_optimizer_step(self) -> None:
        if self.step is StepPhase.IDLE:
            self.step = StepPhase.IN_OPTIMIZER

    def enter_wrapper_step(self) -> None:
        self.step = StepPhase.IN_WRAPPER

    def exit_step(self) -> None:
        self.step = StepPhase.IDLE
