"""`minimoment.watch`, and the hooks through which it follows any training loop.

A watched step runs through the methods of `Watch` in this order:

1. For each micro-batch, the forward pass leaves its inputs with `ForwardInputs`. `backward()` calls
   - `_before_backward`, which starts a `Session` the first time, and hooks the parameters;
   - `_on_gradient` for each gradient, before an engine reduces it or a clip scales it;
   - `_after_backward`, which records the loss and the micro-batch. Under `step_in_backward()`,
     the step's last pass goes on to 4, since the loop need not call `step()`.
2. If a `GradScaler` or DeepSpeed wraps the optimizer, `_around_wrapper_step` records the loss
   scale. The wrapper then runs 3, or skips it after an overflow.
3. `optimizer.step()` calls
   - `_before_optimizer_step`, and through it `_measure_optimizer_input`, which measures the
     gradients that reached the optimizer;
   - under `layerwise`, `_on_gradient` for each gradient that 1 has left out: those of the blocks
     and below;
   - `_on_update`, if the optimizer is one of ours, which hands over the norms that it has summed
     anyway. Under `step_in_backward()`, this is called during 1;
   - `_after_optimizer_step`.
4. When the outermost `step()` returns, `_end_step` sums the measurements over the ranks, and starts
   their copy to the host.
5. `_judge_arrived` takes the steps whose copies have arrived. Rank 0 applies the rules to them, and
   writes the records. It is called after each step, before each backward pass, at a Trainer's log,
   in `remove()` and at exit. So on a GPU, a step's line may be written a step or more later.

Every `every`-th step is a *check*, which measures more and waits for the device.

states.py has the states that these methods pass through, and session.py does the measuring. An
exception while measuring never reaches the training loop: see `_fail`.
"""

import atexit
import logging
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from minimoment.core.errors import InputError
from minimoment.core.listeners import patch_call
from minimoment.tools.watch.measuring.batches import ForwardInputs
from minimoment.tools.watch.measuring.hooks import GradientHooks, hook_clips
from minimoment.tools.watch.measuring.ranks import RankAgreement
from minimoment.tools.watch.measuring.trainer_batches import TrainerBatches, follow_trainers
from minimoment.tools.watch.measuring.watched_model import WatchedModel
from minimoment.tools.watch.records import check_arguments
from minimoment.tools.watch.saves import Save, Saves
from minimoment.tools.watch.session import AllRanksStop, Session
from minimoment.tools.watch.states import BackwardPhase, Status, StepPhase, WatchState
from minimoment.torch import engines
from minimoment.torch.callers import scalers
from minimoment.torch.callers.trainers import calling_trainer
from minimoment.torch.engines.deepspeed import RunningEngine
from minimoment.torch.roles.tree import unwrapped
from minimoment.trainers.identify import is_ours, unwrap_optimizer

Method = TypeVar("Method", bound=Callable[..., None])


def watch(
    model: nn.Module, optimizer: Any, folder: str | os.PathLike[str], *, every: int = 10
) -> "Watch":
    """Watch a model train, log faults as they happen, and keep records for `minimoment report`.

    Call it on every rank, before or after the model is wrapped or sharded. It changes nothing in
    the training, and lasts as long as the optimizer, or until the handle's `remove()`.

    Args:
        optimizer: Any torch optimizer, or Accelerate's or DeepSpeed's wrapper of one.
        folder: Where rank 0 writes the records. A resumed run may use the same folder.
        every: The number of steps between two checks of the engine's gradients, the replicas, lost
            updates and the peak memory. The host waits for the device only at a check.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    if optimizer is None:
        raise InputError(
            "optimizer is None. A Trainer builds its own in train(): call watch in a callback's "
            "on_train_begin, or start the script with `minimoment run --watch DIR`."
        )
    if not isinstance(unwrap_optimizer(optimizer), torch.optim.Optimizer):
        raise InputError(f"optimizer must be a torch optimizer, not a {type(optimizer).__name__}.")
    return Watch(model, unwrap_optimizer(optimizer), check_arguments(folder, every), int(every))


def _while_measuring(method: Method) -> Method:
    """Run a method only in `Status.MEASURING`, uncompiled, and pass any exception to `_fail`."""

    @wraps(method)
    def guarded(self: "Watch", *args: Any) -> None:
        if self._state.status is Status.MEASURING:
            try:
                method(self, *args)
            except Exception as error:
                self._fail(error)

    return cast(Method, torch.compiler.disable(guarded))


class Watch:
    """The handle that `watch` returns.

    Only the hooks on the optimizer refer to it strongly, so it lives as long as the optimizer.
    """

    def __init__(self, model: nn.Module, optimizer: Any, folder: Path, every: int) -> None:
        self._model = model
        self._optimizer = optimizer
        self._folder = folder
        self._every = every
        self._state = WatchState()
        self._warn_of_stop = _WarnOnce()
        self._warn_of_write_failure = _WarnOnce()
        # These three are set during the first step, when every engine has wrapped the model.
        self._session: Session | None = None
        self._deepspeed: RunningEngine | None = None
        self._gradient_hooks: GradientHooks | None = None

        self._step_hooks = ExitStack()
        self._update_hook = ExitStack()
        self._patches = ExitStack()
        self._patches.callback(hook_clips(self._around_clip))
        self._hook_optimizer()
        # torch has no hook around a whole backward pass. `Tensor.backward` calls this function:
        # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/_tensor.py#L623
        self._patch(torch.autograd, "backward", self._around_backward)
        # A step that the scaler skips calls none of the optimizer's hooks.
        self._patch(torch.amp.GradScaler, "step", self._around_scaler_step)
        self._forward_inputs = ForwardInputs(model)
        self._patches.callback(self._forward_inputs.remove)
        self._trainer_batches: TrainerBatches | None = None
        if trainer_class := getattr(sys.modules.get("transformers.trainer"), "Trainer", None):
            self._trainer_batches = follow_trainers(trainer_class)
        _LIVE_WATCHES.add(self)

    def remove(self) -> None:
        """Stop watching, and finish the records. All ranks must call it at the same step."""
        self._stop()
        self._step_hooks.close()

    def _stop(self) -> None:
        """Do all that `remove` does, but leave torch's step hooks, which then do nothing.

        A failure calls this from inside such a hook, while torch is iterating over them:
        https://github.com/pytorch/pytorch/blob/v2.13.0/torch/optim/optimizer.py#L534
        """
        self._judge_arrived(wait=True)
        self._patches.close()
        self._update_hook.close()
        if self._gradient_hooks:
            self._gradient_hooks.remove()
        self._session = self._trainer_batches = None
        self._state.remove()

    # 1. Each backward pass.

    @contextmanager
    def _around_backward(self, tensors: Any = None, *args: Any, **kwargs: Any) -> Iterator[None]:
        if self._state.backward is BackwardPhase.RUNNING:
            # Reentrant activation checkpointing nests passes of its own, in CheckpointFunction:
            # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/utils/checkpoint.py#L331
            yield
            return
        # A pass that `layerwise` runs inside the step only continues one of the user's.
        is_users = not (self._session and self._session.is_resuming_passes)
        if is_users:
            self._before_backward()
        self._state.enter_backward()
        try:
            yield
        finally:
            self._state.exit_backward()
        if is_users:
            self._after_backward(tensors)
            if self._state.step is StepPhase.IDLE and self._has_stepped_in_backward():
                self._end_step()

    @_while_measuring
    def _before_backward(self) -> None:
        self._judge_arrived(wait=False)
        session = self._ensure_session()
        assert self._gradient_hooks
        self._gradient_hooks.refresh()
        session.begin_backward()

    @_while_measuring
    def _on_gradient(self, rows: Sequence[int], grad: Tensor, accumulated: Tensor | None) -> None:
        if self._state.backward is BackwardPhase.RUNNING and self._session:
            self._session.add_gradient(rows, grad, accumulated)

    @_while_measuring
    def _after_backward(self, roots: Any) -> None:
        batch = self._forward_inputs.take()
        if of_trainer := self._trainer_batches and self._trainer_batches.current():
            batch = replace(of_trainer, fp16=batch.fp16)
        if self._session:
            self._session.end_backward(roots, batch)

    @torch.compiler.disable
    def _has_stepped_in_backward(self) -> bool:
        return self._session is not None and self._session.ends_with_pass()

    @contextmanager
    def _around_clip(
        self, params: Any, limit: float, norm: Tensor, *_: Any, **__: Any
    ) -> Iterator[None]:
        self._record_clip(params, limit, norm)
        yield

    @_while_measuring
    def _record_clip(self, params: list[Tensor], limit: float, norm: Tensor) -> None:
        if self._session and self._session.meter:
            self._session.meter.add_clip(params, float(limit), norm)

    # 2. The step of a wrapper around the optimizer, if there is one.

    @contextmanager
    def _around_scaler_step(
        self, scaler: Any, optimizer: Any, *_: Any, **__: Any
    ) -> Iterator[None]:
        if unwrap_optimizer(optimizer) is not self._optimizer or not scaler.is_enabled():
            yield
            return
        with self._around_wrapper_step(partial(scalers.loss_scale, scaler)):
            yield

    @contextmanager
    def _around_deepspeed_step(self, *_: Any, **__: Any) -> Iterator[None]:
        with self._around_wrapper_step(lambda: self._deepspeed and self._deepspeed.loss_scale):
            yield

    @contextmanager
    def _around_wrapper_step(self, get_loss_scale: Callable[[], Any]) -> Iterator[None]:
        is_outermost = self._state.step is not StepPhase.IN_WRAPPER
        self._state.enter_wrapper_step()
        self._record_loss_scale(get_loss_scale)
        try:
            yield
        finally:
            if is_outermost:
                self._state.exit_step()
        if is_outermost:
            self._end_step()

    @_while_measuring
    def _record_loss_scale(self, get_loss_scale: Callable[[], Any]) -> None:
        self._ensure_session().record_loss_scale(get_loss_scale)

    # 3. The optimizer's own step.

    @torch.compiler.disable
    def _before_optimizer_step(
        self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """torch's step pre-hook. `args[0]` is the optimizer. Returns new arguments, or None."""
        # DeepSpeed and torch.distributed.checkpoint step once on zeros, only to create the state.
        if self._state.step is StepPhase.IDLE and engines.is_start_up_step():
            return None
        closure_is_positional = len(args) > 1
        closure = args[1] if closure_is_positional else kwargs.get("closure")
        if not callable(closure) and self._session and self._session.has_nothing_to_step:
            return None
        self._state.enter_optimizer_step()

        if not callable(closure):
            self._measure_optimizer_input(kwargs)
            return None

        # Lightning and L-BFGS run the backward pass in the closure, so measure after it.
        def closure_then_measure() -> Any:
            loss = closure()
            self._measure_optimizer_input(kwargs)
            return loss

        if closure_is_positional:
            return (args[0], closure_then_measure, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_measure}

    @_while_measuring
    def _measure_optimizer_input(self, step_kwargs: dict[str, Any]) -> None:
        self._ensure_session().measure_optimizer_input(step_kwargs)

    @_while_measuring
    def _on_update(self, inputs: Any, norms: Any) -> None:
        if self._session and self._session.meter:
            self._session.meter.add_update_norms(inputs, norms)

    @torch.compiler.disable
    def _after_optimizer_step(self, *_: Any) -> None:
        if self._state.step is StepPhase.IN_OPTIMIZER:
            self._state.exit_step()
            self._end_step()

    # 4. The end of the step.

    @torch.compiler.disable
    def _end_step(self) -> None:
        """This runs in `Status.FAILED` too: the other ranks wait for this one in the all-reduce."""
        session = self._session
        if session is None:
            return
        self._finish_measuring(session)
        try:
            session.send(failed=self._state.status is not Status.MEASURING)
        except Exception as error:
            self._session = None
            self._fail(error)
        self._judge_arrived(wait=False)

    @_while_measuring
    def _finish_measuring(self, session: Session) -> None:
        session.finish_measuring()

    # 5. The steps whose measurements have reached the host.

    def _judge_arrived(self, *, wait: bool) -> None:
        session = self._session
        if session is None:
            return
        try:
            for reading in session.arrived_readings(wait=wait):
                if session.judge and self._state.status is Status.MEASURING:
                    session.judge.process(reading)
        except Exception as error:
            self._fail(error)

    @contextmanager
    def _around_trainer_log(self, logs: dict[str, float], *_: Any, **__: Any) -> Iterator[None]:
        """Add the latest metrics to each of the Trainer's log entries for a training step."""
        judge = self._session.judge if self._session else None
        if "loss" in logs and judge and self._state.status is Status.MEASURING:
            self._judge_arrived(wait=False)
            logs |= {f"watch/{name}": value for name, value in judge.metrics.items()}
        yield

    @_while_measuring
    def _on_save(self, save: Save) -> None:
        session = self._session
        if session and session.judge and (path := save.checkpoint_of(unwrapped(self._model))):
            session.judge.add_checkpoint(path, session.steps_taken)

    # Setting up.

    def _ensure_session(self) -> Session:
        """The session. A new one starts at the first step, and when a parameter is unfrozen."""
        previous = self._session
        if previous and not previous.is_outdated():
            return previous
        self._judge_arrived(wait=True)
        self._session = None
        trainer = calling_trainer()
        try:
            if previous is None:
                self._attach_to_deepspeed()
                self._patches.callback(Saves(unwrapped(self._model), self._on_save).remove)
                if trainer:
                    self._patch(trainer, "log", self._around_trainer_log)
            watched_before = {info.name for info in previous.model.infos} if previous else set()
            model = WatchedModel(self._model, self._deepspeed, watched_before)
            self._session = Session(
                model,
                self._optimizer,
                deepspeed=self._deepspeed,
                trainer=trainer,
                folder=self._folder,
                every=self._every,
                previous=previous,
                on_write_failure=self._warn_of_write_failure,
            )
        except Exception:
            RankAgreement.vote_no()  # so that the other ranks do not wait for this one
            raise
        if self._gradient_hooks:
            self._gradient_hooks.remove()
        self._gradient_hooks = GradientHooks(model.uses, self._on_gradient)
        return self._session

    def _attach_to_deepspeed(self) -> None:
        """If a DeepSpeed engine trains the model, follow that engine's model and optimizer."""
        module = unwrapped(self._model)
        for deepspeed in RunningEngine.alive():
            if module in deepspeed.model.modules():
                self._deepspeed, self._model = deepspeed, deepspeed.model
                # Accelerate or DeepSpeed may have replaced the optimizer that the user passed.
                if deepspeed.optimizer is not self._optimizer:
                    self._optimizer = deepspeed.optimizer
                    self._hook_optimizer()
                if deepspeed.wrapper:
                    self._patch(deepspeed.wrapper, "step", self._around_deepspeed_step)
                return

    def _hook_optimizer(self) -> None:
        """Hook `self._optimizer`, and unhook the one that it has replaced."""
        hooks, optimizer = self._step_hooks, self._optimizer
        hooks.close()
        self._update_hook.close()
        hooks.enter_context(optimizer.register_step_pre_hook(self._before_optimizer_step))
        hooks.enter_context(optimizer.register_step_post_hook(self._after_optimizer_step))
        if is_ours(optimizer):
            self._update_hook.enter_context(optimizer.register_update_hook(self._on_update))

    def _patch(self, owner: Any, name: str, listener: Any) -> None:
        self._patches.callback(patch_call(owner, name, listener))

    # Failing.

    def _fail(self, error: Exception) -> None:
        """Warn, and stop measuring. Keep the hooks only while the other ranks need this one."""
        self._state.fail()
        if isinstance(error, AllRanksStop):
            self._warn_of_stop(str(error))
        else:
            kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
            self._warn_of_stop(f"has stopped ({kind}{str(error).rstrip('.')})")
        if isinstance(error, AllRanksStop) or self._session is None:
            self._stop()


class _WarnOnce:
    """Warns of the first problem that it is called with, and ignores the later ones."""

    def __init__(self) -> None:
        self._message: str | None = None

    def __call__(self, problem: str) -> None:
        if self._message is not None:
            return
        self._message = f"minimoment.watch {problem}. The run goes on."
        try:
            warnings.warn(self._message, RuntimeWarning, stacklevel=2)
        except RuntimeWarning:  # Under `-W error`, the warning must not end the run.
            logging.getLogger("minimoment.watch").warning(self._message)


_LIVE_WATCHES: weakref.WeakSet[Watch] = weakref.WeakSet()


@atexit.register
def _finish_records() -> None:
    """At exit, the last step's measurements may still be on their way from the device."""
    for handle in list(_LIVE_WATCHES):
        handle._judge_arrived(wait=True)
