"""What is in force in torch while a dry run's script runs, until its Trainer takes over."""

from contextlib import ExitStack
from types import ModuleType
from unittest import mock

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from minimoment.tools.dry_run.hollow import StayHollow, empty_out
from minimoment.tools.dry_run.trainer import stop_own_loop
from minimoment.tools.plan.from_trainer.operators import OnCpu

_in_force = ExitStack()


def turn_on(_: ModuleType) -> None:
    _in_force.enter_context(OnCpu())
    _in_force.enter_context(StayHollow())
    _in_force.enter_context(register_module_parameter_registration_hook(empty_out))
    _in_force.enter_context(mock.patch.object(torch.Tensor, "backward", stop_own_loop))
    _in_force.enter_context(register_optimizer_step_pre_hook(stop_own_loop))


def turn_off() -> None:
    _in_force.close()
