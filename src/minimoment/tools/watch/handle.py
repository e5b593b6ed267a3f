"""`minimoment.watch`: where a step begins and ends under any loop, and what a failure does."""

import atexit
import logging
import os
import re
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from minimoment.core.errors import InputError
from minimoment.tools.watch.measuring.hooks import GradientHooks
from minimoment.tools.watch.measuring.model import WatchedModel
from minimoment.tools.watch.measuring.ranks import Agreement
from minimoment.tools.watch.records import check_request
from minimoment.tools.watch.session import Session, Stopped, tensors_of
from minimoment.tools.watch.taps import tap
from minimoment.torch import engines
from minimoment.torch.callers import scalers
from minimoment.torch.callers.trainers import calling_trainer
from minimoment.torch.engines.deepspeed import RunningEngine
from minimoment.torch.roles.tree import unwrapped
from minimoment.trainers.backward import innermost
from minimoment.trainers.trainer import is_ours

Method = TypeVar("Method", bound=Callable[..., None])
#: An optimizer with such an option or state keeps what a weight's rounding drops, or its mean.
_COMPENSATES = re.compile("kahan|compensat|stochastic|master|error|remainder")


def watch(
    model: nn.Module, optimizer: Any, folder: str | os.PathLike[str], *, every: int = 10
) -> "Watch":
    """Watch a model train, say at once what goes wrong, and keep records for `minimoment report`.

    Call it on every rank, before or after the model is wrapped or sharded. It changes nothing in
    the training, and lasts as long as the optimizer, or until the handle's `remove()`.

    Args:
        optimizer: Any torch optimizer, or Accelerate's or DeepSpeed's wrapper of one.
        folder: Where the first rank writes. A resumed run may use the same.
        every: At every so many steps it also checks the engine's gradients, the replicas, the
            updates and the peak memory. The host waits for the device only there.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    if optimizer is None:
        raise InputError(
            "optimizer is None. A Trainer builds its own in train(): call watch in a callback's "
            "on_train_begin, or start the script with `minimoment run --watch DIR`."
        )
    if not isinstance(innermost(optimizer), torch.optim.Optimizer):
        raise InputError(f"optimizer must be a torch optimizer, not a {type(optimizer).__name__}.")
    return Watch(model, innermost(optimizer), check_request(folder, every), int(every))


def _guarded(method: Method) -> Method:
    """After its first failure the watch measures nothing more, and the run goes on."""

    @wraps(method)
    def guarded(self: "Watch", *args: Any) -> None:
        if not self._failed:
            try:
                method(self, *args)
            except Exception as error:
                self._fail(error)

    return cast(Method, torch.compiler.disable(guarded))


class Watch:
    """The handle that `watch` returns.

    It looks at the model only when the first step is under way: by then every engine has done its
    wrapping, and the engine and the Trainer are among the callers.
    """

    def __init__(self, model: nn.Module, optimizer: Any, folder: Path, every: int) -> None:
        self._model, self._optimizer, self._folder, self._every = model, optimizer, folder, every
        self._session: Session | None = None
        self._engine: RunningEngine | None = None
        self._gradient_hooks: GradientHooks | None = None
        self._failed = self._warned = self._in_backward = self._wrapped = self._begun = False
        self._undo, self._undo_optimizer = ExitStack(), ExitStack()
        self._undo.push(self._undo_optimizer)
        self._undo.callback(tap(torch.autograd, "backward", self._around_backward))
        self._undo.callback(tap(torch.amp.GradScaler, "step", self._around_scaler))
        self._hook_optimizer()
        _ALIVE.add(self)

    def remove(self) -> None:
        """Stop watching, and finish the records. All ranks call it at the same step."""
        self._judge(True)
        self._undo.close()
        self._failed, self._session = True, None
        if self._gradient_hooks:
            self._gradient_hooks.remove()

    def _warn(self, problem: str) -> None:
        if not self._warned:
            self._warned, message = True, f"minimoment.watch {problem}. The run goes on."
            try:
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            except RuntimeWarning:
                logging.getLogger("minimoment.watch").warning(message)

    def _fail(self, error: Exception) -> None:
        self._failed = True
        if isinstance(error, Stopped):
            self._warn(str(error))
        else:
            kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
            self._warn(f"has stopped ({kind}{str(error).rstrip('.')})")
        if isinstance(error, Stopped) or not self._session:
            self.remove()

    def _hook_optimizer(self) -> None:
        """These hooks are all that keeps the watch alive."""
        self._undo_optimizer.close()
        optimizer = self._optimizer
        self._undo_optimizer.enter_context(optimizer.register_step_pre_hook(self._before_step))
        self._undo_optimizer.enter_context(optimizer.register_step_post_hook(self._after_step))
        if is_ours(optimizer):
            self._undo_optimizer.enter_context(optimizer.register_update_hook(self._summed))

    def _current(self) -> Session:
        """The session, which starts anew if more parameters are trained from this step on."""
        old = self._session
        if old and (old.meter or not any(tensor.requires_grad for tensor in old.model.frozen)):
            return old
        self._judge(True)
        self._session, trainer = None, calling_trainer()
        try:
            if not old:
                self._join_callers(trainer)
            earlier = {info.name for info in old.model.infos} if old else set()
            model = WatchedModel(self._model, self._engine, earlier)
            self._session = Session(
                *(model, self._optimizer, self._engine, trainer, self._folder, self._every),
                steps_taken=old.steps if old else None,
                on_failure=self._warn,
            )
        except Exception:
            Agreement(None)  # The other ranks need not wait for this one.
            raise
        if self._gradient_hooks:
            self._gradient_hooks.remove()
        self._gradient_hooks = GradientHooks(model.uses, self._made)
        return self._session

    def _join_callers(self, trainer: Any) -> None:
        inner = unwrapped(self._model)
        ours = (each for each in RunningEngine.alive() if inner in each.model.modules())
        if engine := next(ours, None):
            # Accelerate and DeepSpeed may each have put another optimizer in its place.
            self._engine, self._model, self._optimizer = engine, engine.model, engine.optimizer
            self._hook_optimizer()
            if engine.wrapper:
                self._undo.callback(tap(engine.wrapper, "step", self._around_engine))
        if trainer:
            self._undo.callback(tap(trainer, "log", self._around_log))

    @contextmanager
    def _around_backward(self, tensors: Any = None, *args: Any, **kwargs: Any) -> Iterator[None]:
        """Reentrant activation checkpointing runs passes of its own inside the user's."""
        if self._in_backward:
            yield
            return
        self._begin_pass()
        self._in_backward = True
        try:
            yield
        finally:
            self._in_backward = False
        self._end_pass(tensors)

    @_guarded
    def _begin_pass(self) -> None:
        self._judge(False)
        session = self._current()
        assert self._gradient_hooks
        self._gradient_hooks.renew()
        if is_ours(self._optimizer) and self._optimizer.steps_in_backward:
            session.measuring().will_step(tensors_of(self._optimizer))

    @_guarded
    def _made(self, rows: Sequence[int], gradient: Tensor, earlier: Tensor | None) -> None:
        """Outside `backward()` it is `torch.autograd.grad`, whose result no optimizer gets."""
        if self._in_backward and self._session:
            self._session.measuring().made(rows, gradient, earlier)

    @_guarded
    def _end_pass(self, roots: Any) -> None:
        if self._session and self._session.meter:
            root = roots[0] if isinstance(roots, list | tuple) and len(roots) == 1 else roots
            is_loss = isinstance(root, Tensor) and root.numel() == 1
            if is_loss and self._engine and self._engine.left_unscaled(root):
                self._session.meter.facts.scale_omitted = True
            self._session.meter.end_pass(root if is_loss else None)

    @torch.compiler.disable
    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Lightning and L-BFGS run the backward pass in a closure, inside the step."""
        self._begun = self._begun or not engines.is_start_up_step()
        if not self._begun:
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            return self._receive(kwargs)

        def watched() -> Any:
            loss = closure()
            self._receive(kwargs)
            return loss

        if len(args) > 1:
            return (args[0], watched, *args[2:]), kwargs
        return args, {**kwargs, "closure": watched}

    @_guarded
    def _receive(self, keywords: dict[str, Any]) -> None:
        meter, optimizer = self._current().measuring(), self._optimizer
        meter.facts.stepped = True
        meter.will_step(tensors_of(optimizer))
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:
            meter.unscale = 1 / scale
        elif self._engine and (factor := self._engine.deferred_factor(keywords)) is not None:
            meter.unscale = factor
        if is_ours(optimizer):
            meter.facts.guarded |= optimizer.max_grad_norm is not None
            return
        for group in optimizer.param_groups:
            must_move = meter.facts.checking and _must_move(optimizer, group)
            meter.received(group["params"], must_move=must_move)

    @_guarded
    def _summed(self, inputs: Any, norms: Any) -> None:
        if self._session and self._session.meter:
            self._session.meter.summed(inputs, norms)

    def _after_step(self, *_: Any) -> None:
        if not self._wrapped:
            self._end_step()

    @contextmanager
    def _around_scaler(self, scaler: Any, optimizer: Any, *_: Any, **__: Any) -> Iterator[None]:
        if innermost(optimizer) is not self._optimizer or not scaler.is_enabled():
            yield
            return
        with self._wrapping(partial(scalers.loss_scale, scaler)):
            yield

    @contextmanager
    def _around_engine(self, *_: Any, **__: Any) -> Iterator[None]:
        with self._wrapping(lambda: self._engine and self._engine.loss_scale):
            yield

    @contextmanager
    def _wrapping(self, loss_scale: Callable[[], Any]) -> Iterator[None]:
        """Within it the optimizer steps once, or once for each partition, or is skipped."""
        outer, self._wrapped, self._begun = self._wrapped, True, True
        self._note_scale(loss_scale)
        try:
            yield
        finally:
            self._wrapped = outer
        if not outer:
            self._end_step()

    @_guarded
    def _note_scale(self, loss_scale: Callable[[], Any]) -> None:
        meter = self._current().measuring()
        if not meter.facts.scaled and (scale := loss_scale()) is not None:
            meter.note("loss_scale", scale)
            meter.facts.scaled = meter.facts.guarded = True

    @torch.compiler.disable
    def _end_step(self) -> None:
        """Not guarded: a rank that has failed must still take its part in the exchange."""
        session = self._session
        begun, self._begun = self._begun, False
        if not (session and begun):
            return
        self._finish()
        try:
            session.send(failed=self._failed)
        except Exception as error:
            self._session = None
            self._fail(error)
        self._judge(False)

    @_guarded
    def _finish(self) -> None:
        assert self._session
        meter = self._session.measuring()
        if (lr := self._optimizer.param_groups[0].get("lr")) is not None:
            meter.note("lr", lr)
        meter.finish()

    def _judge(self, wait: bool) -> None:
        if session := self._session:
            try:
                for reading in session.arrived(wait=wait):
                    if session.judge and not self._failed:
                        session.judge.consider(reading)
            except Exception as error:
                self._fail(error)

    @contextmanager
    def _around_log(self, logs: dict[str, float], *_: Any, **__: Any) -> Iterator[None]:
        if "loss" in logs and self._session and self._session.judge and not self._failed:
            self._judge(False)
            logs |= {f"watch/{name}": x for name, x in self._session.judge.figures.items()}
        yield


def _must_move(optimizer: Any, group: dict[str, Any]) -> bool:
    """Whether an update that does not change a weight is lost."""
    state: Any = next(iter(optimizer.state.values()), {})
    options = {**vars(optimizer), **group, **(state if isinstance(state, dict) else {})}
    is_on = (str(key) for key, value in options.items() if value is not None and value is not False)
    return bool(group.get("lr")) and not any(map(_COMPENSATES.search, is_on))


_ALIVE: weakref.WeakSet[Watch] = weakref.WeakSet()


@atexit.register
def _finish_records() -> None:
    """The last step's figures may still be on their way from the device."""
    for each in list(_ALIVE):
        each._judge(True)
