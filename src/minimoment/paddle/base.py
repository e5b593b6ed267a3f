"""The base class of the Paddle optimizers: the `paddle.optimizer.Optimizer` contract.

To follow a step, read `_apply_optimize`, `_prepare` and `_update`, and then `step/update.py`.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any, Literal, NamedTuple, NoReturn

import paddle
from paddle import Tensor, nn
from paddle.optimizer.lr import LambdaDecay, LRScheduler

from minimoment.core.errors import InputError, capture_error
from minimoment.kernels.coefficients import Hyperparameters
from minimoment.kernels.device_ops import DeviceOps
from minimoment.kernels.formats import Format
from minimoment.paddle import backward, checkpoints, engines, flex, gradients
from minimoment.paddle.adapter import ADAPTER
from minimoment.paddle.device_ops import as_number
from minimoment.paddle.gradients import Pairs
from minimoment.paddle.masters import master_weight
from minimoment.paddle.registry import Registry
from minimoment.paddle.state import StateManager
from minimoment.step.adapter import check_inputs
from minimoment.step.backward import BackwardSteps, Bucket
from minimoment.step.description import Description, describe_parameter
from minimoment.step.inputs import StepInput, StepInputs
from minimoment.step.kernel_cache import CachedKernel, KernelCache
from minimoment.step.optimizer import CommonOptimizer
from minimoment.step.options import (
    check_clipping,
    check_hyperparameters,
    check_settings,
    checked_hyperparameters,
    per_backward_pass,
)
from minimoment.step.signals import deferred_signals
from minimoment.step.skips import SkipCounter
from minimoment.step.state import StateOptions
from minimoment.step.update import total_squared_norm, update_parameters

Group = Mapping[str, Any]

_REFUSED = {
    "use_lowprecision_moment": 'Use moments="bf16" or "fp8", which round without bias.',
    "lazy_mode": "Every element is updated at every step.",
    "amsgrad": "Use paddle.optimizer.AdamW for it.",
}
_NOT_OF_GROUPS = (
    *("momentum", "moments", "master_bits", "multi_precision", "max_grad_ratio"),
    *("backend", "seed", "blocks", "factor_embeddings"),
)


class GroupUpdate(NamedTuple):
    """One parameter group's arguments for `update_parameters`."""

    kernels: Sequence[CachedKernel]
    gradients: Sequence[Tensor | None]
    hyperparameters: Sequence[Hyperparameters]
    max_grad_norm: float | None


class Optimizer(CommonOptimizer, paddle.optimizer.Optimizer):
    """AdamW in which elements may share their second moment v.

    Each subclass chooses which elements do, and documents the arguments. Paddle's wrappers read and
    replace private attributes of its AdamW, such as `_grad_clip`, so ours have the same names.
    """

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        beta1: float | Tensor = 0.9,
        beta2: float | Tensor = 0.999,
        epsilon: float | Tensor = 1e-8,
        parameters: nn.Layer | Iterable[Tensor] | Iterable[dict[str, Any]] | None = None,
        weight_decay: float | Tensor = 0.01,
        use_lowprecision_moment: bool = False,
        lr_ratio: Callable[[Tensor], float] | None = None,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        grad_clip: Any = None,
        lazy_mode: bool = False,
        multi_precision: bool = False,
        amsgrad: bool = False,
        name: str | None = None,
        *,
        momentum: bool = True,
        moments: str = "bf16",
        master_bits: int | None = None,
        max_grad_ratio: float | Literal["auto"] | None = "auto",
        backend: str = "auto",
        seed: int = 0,
        model: nn.Layer | None = None,
        blocks: Mapping[str, str] | None = None,
        factor_embeddings: bool = True,
    ) -> None:
        _check_dynamic()
        self._beta1, self._beta2, self._epsilon = beta1, beta2, epsilon
        self._weight_decay, self._grad_clip, self._lr_ratio = weight_decay, grad_clip, lr_ratio
        self._apply_decay_param_fun = apply_decay_param_fun
        self._master_bits, self._multi_precision_requested = master_bits, multi_precision
        flags = dict(zip(_REFUSED, (use_lowprecision_moment, lazy_mode, amsgrad), strict=True))
        _check_group({**self._defaults(), **flags})
        check_hyperparameters(
            0 if isinstance(learning_rate, LRScheduler) else learning_rate, (0, 0), 0, 0
        )
        check_settings(backend, seed, momentum)
        self._set_max_grad_ratio(max_grad_ratio)
        self._momentum, self._moments, self._seed = momentum, moments, int(seed)
        self._grouped_ids, self.grad_norm = set[int](), None
        self._backward_steps: backward.PaddleBackwardSteps | None = None
        Format(moments=moments, master_bits=self._effective_master_bits)
        if model is not None and not isinstance(model, nn.Layer):
            raise TypeError(f"model= must be a paddle.nn.Layer, not a {type(model).__name__}.")

        whole_model = isinstance(parameters, nn.Layer)
        if isinstance(parameters, nn.Layer):
            model = parameters if model is None else model
            parameters = [p for p in parameters.parameters() if not p.stop_gradient]
        self._registry = Registry(self._algorithm, model, blocks, factor_embeddings)
        self._states = StateManager(self._registry)
        self._kernels = KernelCache(ADAPTER, self._algorithm, backend)
        self._skips = SkipCounter(self._registry.parameters)
        self._flex_buffers: flex.Saved | None = None
        super().__init__(learning_rate, parameters, None, grad_clip, name)
        if not self._parameter_list:
            raise InputError("There is no parameter to train. Pass or unfreeze some first.")
        pairs = [(p, index) for index, group in enumerate(self._groups()) for p in group["params"]]
        self._registry.add(pairs)
        self._no_decay = {
            name
            for name, m in self._registry.members.items()
            if whole_model and not m.info.role.decays
        }

    def _defaults(self) -> dict[str, Any]:
        keys = ("beta1", "beta2", "epsilon", "weight_decay", "grad_clip")
        return {key: getattr(self, f"_{key}") for key in keys}

    def _groups(self) -> Sequence[Group]:
        """The groups as they are now. Sharding replaces the list of parameters."""
        if self._param_groups and isinstance(self._param_groups[0], dict):
            return self._param_groups
        return [{**self._defaults(), "params": self._parameter_list}]

    def _tensors(self) -> list[Tensor]:
        return [tensor for group in self._groups() for tensor in group["params"]]

    def _add_param_group(self, param_group: dict[str, Any]) -> None:
        self._default_dict = self._defaults()
        _check_group({**self._default_dict, **param_group})
        given = param_group["params"]
        if isinstance(given, set):
            raise TypeError("A group's parameters must be in a fixed order: use a list, not a set.")
        members = [given] if isinstance(given, Tensor) else list(given)
        if not self._grouped_ids.isdisjoint(map(id, members)):
            raise InputError("Some parameters appear in more than one parameter group.")
        if self._registry.members:  # `__init__` adds the first groups at once, to warn once.
            self._registry.add([(p, len(self._param_groups)) for p in members])
        self._grouped_ids.update(map(id, members))
        for parameter in members:
            parameter.optimize_attr["learning_rate"] = param_group.get("learning_rate", 1.0)
        self._param_groups.append({**self._default_dict, **param_group, "params": members})
        if self._backward_steps:
            self._backward_steps._install()

    @property
    def _effective_master_bits(self) -> int:
        if self._master_bits is None:
            return 32 if self._multi_precision_requested else 16
        return self._master_bits

    @property
    def _state_options(self) -> StateOptions:
        return StateOptions(
            self._moments, self._effective_master_bits, self._seed, self._momentum, None
        )

    @property
    def _multi_precision(self) -> bool:
        """Whether master weights are saved, for the Trainers. `amp.decorate` sets it:

        https://github.com/PaddlePaddle/Paddle/blob/v3.3.1/python/paddle/amp/auto_cast.py#L818
        """
        parameters = (member.parameter for member in self._registry.members.values())
        narrow = any(not p.stop_gradient and p.dtype != paddle.float32 for p in parameters)
        return narrow and self._effective_master_bits > 16

    @_multi_precision.setter
    def _multi_precision(self, wanted: bool) -> None:
        self._multi_precision_requested = wanted

    def describe(self) -> Description:
        """Each parameter's role, blocks and state bytes, as rows that print as a table."""
        rows = []
        for name, (parameter, info, _) in self._registry.members.items():
            trained = not parameter.stop_gradient or name in self._states.states
            rows.append(
                describe_parameter(
                    info, self._state_options.format_of(parameter) if trained else None
                )
            )
        return Description(rows)

    def step(self) -> None:
        """Update every parameter that has a gradient or a `main_grad`."""
        self._apply_optimize(None, None, [(p, gradients.of(p)) for p in self._tensors()])

    def step_in_backward(self, *, accumulate: int = 1, scaler: Any = None) -> BackwardSteps:
        """Update the parameters as their gradients become complete, and free the gradients.

        It works in one process, for as long as the optimizer is kept. Returns
        a handle whose `remove()` undoes this.

        Args:
            accumulate: The backward passes before each `step()`. With 1, the weights are those of
                the ordinary step. With N, no sum of gradients is kept: each pass is a small step,
                at a rate of lr / sqrt(N), with each beta ** (1 / N) and 1 / N of the decay.
            scaler: The `GradScaler` that scales the loss. A tensor whose gradient overflows is left
                alone for that pass, and the scaler is told at `scaler.step(optimizer)`.
        """
        new, old = backward.PaddleBackwardSteps(self, accumulate, scaler), self._backward_steps
        if old and (old._accumulate, old._scaler) == (new._accumulate, new._scaler):
            return old
        self._apply_loaded_state()
        new._install()
        self._backward_steps = new
        return new

    @paddle.no_grad()
    def _apply_loaded_state(self) -> None:
        """Write a loaded state's master weights into the model, before the next forward pass."""
        self._load_flex_buffers()
        members = [self._registry.members[name] for name in self._states.masters]
        params = (engines.locate(parameter, parameter, info) for parameter, info, _ in members)
        self._states.ensure([self._state_options.spec(ADAPTER, *pair) for pair in params])

    @paddle.no_grad()
    def _update_bucket(
        self, bucket: Bucket, waiting: Mapping[Any, Tensor], loss_scale: Tensor | None
    ) -> tuple[DeviceOps, Tensor]:
        self._load_flex_buffers()
        check_clipping(self._algorithm, None, self.max_grad_ratio)
        by_group: dict[int, list[Tensor]] = {}
        for parameter, _, index in map(self._registry.members.__getitem__, bucket.keys):
            by_group.setdefault(index, []).append(parameter)
        updates, groups = [], self._groups()
        with _without_autocast():
            for index, own in by_group.items():
                pairs = [(p, waiting[p.name]) for p in own if p.name in waiting]
                group = {**groups[index], "params": own}
                updates.append(self._prepare((bucket, index), group, pairs, clip=True))
            self._update(updates, loss_scale=loss_scale, in_backward=True)
            kernels = [kernel for update in updates for kernel in update.kernels]
            return kernels[0].ops, total_squared_norm(kernels)

    def apply_gradients(self, params_grads: Pairs) -> None:
        """Step with these (parameter, gradient) pairs."""
        self._apply_optimize(None, None, params_grads)

    def clear_grad(self, set_to_zero: bool = True) -> None:
        """Zero or free each gradient and `main_grad`."""
        for tensor in self._tensors():
            if not tensor.stop_gradient:
                gradients.clear(tensor, set_to_zero)

    @paddle.no_grad()
    def _apply_optimize(
        self, loss: Any, startup_program: Any, params_grads: Pairs | Group, param_group_idx: int = 0
    ) -> None:
        """The body of every step. `minimize` and fleet's wrappers call this, and not `step`:

        https://github.com/PaddlePaddle/Paddle/blob/v3.3.1/python/paddle/distributed/fleet/meta_optimizers/dygraph_optimizer/dygraph_sharding_optimizer.py#L553
        """
        _check_dynamic()
        self._load_flex_buffers()
        check_clipping(self._algorithm, None, self.max_grad_ratio)
        groups = self._groups()
        # A sharded clip is a collective, so a group in which this rank has no gradient joins too.
        by_group: dict[int, list[tuple[Tensor, Tensor]]] = {
            index: [] for index in range(len(groups))
        }
        if isinstance(params_grads, Mapping):  # one group, from MixPrecisionOptimizer
            clip, params_grads = params_grads["grad_clip"], params_grads["params"]
            same = (index for index, group in enumerate(groups) if group["grad_clip"] is clip)
            by_group = {} if params_grads else {next(same): []}
        for tensor, gradient in params_grads:
            if not tensor.stop_gradient:
                pairs = by_group.setdefault(self._registry.member(tensor).group, [])
                if gradients.is_present(gradient):
                    pairs.append((tensor, gradient))
        found_inf = self._get_auxiliary_var("found_inf")
        if self._backward_steps:
            overflowed = self._backward_steps._on_step(scaled=isinstance(found_inf, Tensor))
            self._set_auxiliary_var("found_inf", overflowed)
            self._backward_steps._refuse_unused(chain.from_iterable(by_group.values()))
            return
        if not any(by_group.values()) and any(map(backward.handle_of, self._tensors())):
            raise InputError(
                "Another optimizer steps these parameters in the backward pass, and leaves no "
                "gradient for this one. Call remove() on its handle, or take over with "
                "step_in_backward()."
            )
        if isinstance(found_inf, Tensor):  # The scaler reads it back after the step.
            found_inf = bool(found_inf)
            self._set_auxiliary_var("found_inf", found_inf)
        with _without_autocast():
            # Every group is checked before the first one changes. A skipped step still creates the
            # state, so that a checkpoint has all its keys.
            updates = [
                self._prepare(index, groups[index], pairs, clip=not found_inf)
                for index, pairs in by_group.items()
            ]
            if found_inf:
                self._skips.host_count += 1
            else:
                self._update(updates)

    def _update(
        self,
        updates: Sequence[GroupUpdate],
        *,
        loss_scale: Tensor | None = None,
        in_backward: bool = False,
    ) -> None:
        """Update one group after the other. As in Paddle, each is clipped by its own norm."""
        with deferred_signals():
            for update in (update for update in updates if update.kernels):
                update_parameters(
                    update.kernels,
                    gradients=update.gradients,
                    hyperparameters=update.hyperparameters,
                    all_reduce=ADAPTER.all_reduce,
                    skips=self._skips,
                    max_grad_norm=update.max_grad_norm,
                    loss_scale=loss_scale,
                    need_norm=in_backward,
                    skip_nonfinite=loss_scale is not None,
                    ends_step=False,
                )
            if not in_backward:
                self._skips.end_step()

    def _prepare(self, key: Hashable, group: Group, pairs: Pairs, *, clip: bool) -> GroupUpdate:
        """Check one group, and gather its gradients, its hyperparameters and its kernels."""
        _check_group(group)
        if paddle.is_compiled_with_cuda() and paddle.cuda.is_current_stream_capturing():
            raise capture_error("only the torch optimizers can be")
        members = [self._registry.member(tensor) for tensor in group["params"]]
        params = [
            engines.locate(tensor, member.parameter, member.info)
            for tensor, member in zip(group["params"], members, strict=True)
        ]
        max_grad_norm = None
        if clip:
            sliced = any(layout.process_groups for _, layout in params)
            pairs, max_grad_norm = gradients.prepare(self, pairs, group["grad_clip"], sliced=sliced)
        by_name = {tensor.name: gradient for tensor, gradient in pairs}
        # Paddle sets the rate and the decay for each parameter. To the kernels, the parameters
        # that agree in both form a group.
        subgroups: dict[tuple[float, bool], int] = {}
        rows = {}
        for member, (tensor, layout) in zip(members, params, strict=True):
            name = member.parameter.name
            # The ranks that share slices need the same table, whatever each of them holds.
            if name in by_name or name in self._states.states or layout.process_groups:
                subgroup = self._lr_ratio_and_decay(member.parameter, name)
                index = subgroups.setdefault(subgroup, len(subgroups))
                rows[name] = StepInput(tensor, layout, index, by_name.get(name))
        inputs = StepInputs.from_rows(rows.values())

        lr, (beta1, beta2, eps, weight_decay) = float(as_number(self.get_lr())), _rates(group)
        hyperparameters = []
        for lr_ratio, decays in subgroups:
            numbers = checked_hyperparameters(
                lr=lr * lr_ratio,
                betas=(beta1, beta2),
                eps=eps,
                weight_decay=weight_decay if decays else 0.0,
                max_grad_ratio=self.max_grad_ratio,
                momentum=self._momentum,
            )
            hyperparameters.append(per_backward_pass(numbers, self._passes))

        options = [self._state_options._replace(passes=self._passes)] * len(subgroups)
        kernels = self._kernels.get(key, inputs, options, self._states.states)
        if kernels is None:
            check_inputs(ADAPTER, inputs)
            self._states.ensure([options[0].spec(ADAPTER, x.tensor, x.layout) for x in inputs])
            kernels = self._kernels.build(key, inputs, options, self._states.states)
        return GroupUpdate(kernels, inputs.gradients, hyperparameters, max_grad_norm)

    def _lr_ratio_and_decay(self, parameter: Tensor, name: str) -> tuple[float, bool]:
        """What a parameter's learning rate is multiplied by, and whether it decays."""
        own = getattr(parameter, "optimize_attr", None) or {}
        ratio = float(as_number(own.get("learning_rate", 1.0)))
        if self._lr_ratio is not None:
            ratio *= float(self._lr_ratio(parameter))
        if self._apply_decay_param_fun is None:
            return ratio, name not in self._no_decay
        return ratio, bool(self._apply_decay_param_fun(name))

    @paddle.no_grad()
    def state_dict(self) -> dict[str, Any]:
        """The state of what this rank holds, under the keys of Paddle's AdamW."""
        self._load_flex_buffers()
        saved, masters, skipped = dict[str, Any](), {}, self.skipped_steps
        for name in (tensor.name for tensor in self._tensors()):
            state, master = self._states.states.get(name), self._states.masters.get(name)
            if state is not None and state["shard"].numel:
                path = self._registry.members[name].info.name
                saved |= checkpoints.save_parameter(name, state, self._seed, path, skipped)
                if master is None and (spec := self._states.stepped.get(name)):
                    master = master_weight(spec.entries(state)[0], spec.layout.shape)
            if master is not None:
                master.name = f"{name}_fp32_master_0"
                masters[name] = master
        return {
            **saved,
            **({checkpoints.MASTERS: masters} if masters else {}),
            **super().state_dict(),
        }

    @paddle.no_grad()
    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load our state in any format, or that of Paddle's AdamW. A refusal changes nothing."""
        members, groups = self._registry.members, self._groups()
        own = {tensor.name: tensor for tensor in self._tensors()}
        trained = [name for name, tensor in own.items() if not tensor.stop_gradient]
        found, loaded = checkpoints.group_by_parameter(state_dict, members, trained), {}
        for name, saved in found.items():
            if name in own:
                member = members[name]
                beta2 = float(as_number(groups[member.group]["beta2"]))
                loaded[name] = checkpoints.read_state(saved, member, self._state_options, beta2)
        masters = checkpoints.read_masters(state_dict, {name: members[name] for name in own})
        schedule = state_dict.get(checkpoints.SCHEDULER)
        if isinstance(self._learning_rate, LRScheduler):
            if schedule:
                self._learning_rate.set_state_dict(schedule)
            elif not isinstance(self._learning_rate, LambdaDecay):
                raise InputError(f"The state has no {checkpoints.SCHEDULER} for the scheduler.")
        self._flex_buffers = None
        self._skips.set_total(
            checkpoints.read_skipped_steps({name: found[name] for name in loaded})
        )
        self._kernels.clear()
        self._states.load(loaded, masters, set(trained) - set(found) if found else set())
        if self._backward_steps:
            self._apply_loaded_state()

    load_state_dict = set_state_dict

    def sharded_state_dict(self, model_sharded_state_dict: Mapping[str, Any]) -> dict[str, Any]:
        """The state as a flex checkpoint saves it, or the tensors that its loader is to fill."""
        self._refuse_slices()
        saved = self.state_dict() if self._flex_buffers is None else self._flex_buffers
        return flex.as_sharded(saved, self._moments, model_sharded_state_dict)

    def _create_accumulators(self, block: Any, parameters: Iterable[Tensor]) -> None:
        """Paddle calls this before it loads a flex checkpoint, which fills tensors in place."""
        self._refuse_slices()
        self._flex_buffers = flex.empty_state_dict(
            map(self._registry.member, parameters), self._state_options
        )

    def _load_flex_buffers(self) -> None:
        """Load what Paddle has written into the buffers. It does not say when it has finished."""
        if self._flex_buffers is not None:
            self.set_state_dict(
                flex.loaded_state_dict(self._flex_buffers, self._moments) | super().state_dict()
            )

    def _refuse_slices(self) -> None:
        if any(self._registry.member(t).parameter is not t for t in self._tensors()):
            raise InputError(
                "A flex checkpoint cannot hold a shared v under split_param. Turn that off, or "
                "use state_dict() or the Trainer's unified_checkpoint."
            )

    # Paddle's wrappers use the following. That is where the set-ups that cannot work are refused.

    @property
    def _master_weights(self) -> dict[str, Tensor]:
        """Sharding stage 2 puts float32 copies here. Our remainders replace those, so none is kept:

        https://github.com/PaddlePaddle/Paddle/blob/v3.3.1/python/paddle/distributed/fleet/meta_parallel/sharding/group_sharded_optimizer_stage2.py#L341
        """
        return {}

    @_master_weights.setter
    def _master_weights(self, masters: dict[str, Tensor]) -> None:
        if masters:
            raise engines.unsupported_error("sharding with offload")

    @property
    def _optim(self) -> NoReturn:
        engines.refuse_stage_3()
        raise AttributeError("_optim")

    def _create_master_weight(self, param: Tensor) -> NoReturn:
        raise engines.unsupported_error(
            "a wrapper that keeps the weights as float32 master copies alone"
        )

    def use_fusion_storage(self) -> NoReturn:
        raise InputError(
            "minimoment.paddle's state cannot be fused. Turn off fuse_optimizer_states."
        )


def _without_autocast() -> AbstractContextManager[object]:
    return paddle.amp.auto_cast(False) if paddle.is_autocast_enabled() else nullcontext()


def _check_dynamic() -> None:
    if not paddle.in_dynamic_mode():
        raise InputError(
            "minimoment.paddle does not support static graphs. Step the optimizer in dynamic mode, "
            "outside paddle.jit.to_static."
        )


def _rates(group: Group) -> list[Any]:
    return [as_number(group[key]) for key in ("beta1", "beta2", "epsilon", "weight_decay")]


def _check_group(group: Group) -> None:
    *betas, epsilon, decay = _rates(group)
    check_hyperparameters(as_number(group.get("learning_rate", 1.0)), betas, epsilon, decay)
    for key, instead in _REFUSED.items():
        if group.get(key):
            raise InputError(f"minimoment.paddle does not support {key}=True. {instead}")
    for key in _NOT_OF_GROUPS:
        if key in group:
            raise InputError(f"{key} is an argument of the optimizer, not of one group.")
