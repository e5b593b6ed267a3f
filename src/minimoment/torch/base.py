"""The base class of the torch optimizers: the `torch.optim.Optimizer` contract.

To follow a step, read `Optimizer.step`, then `Optimizer._update`, then `step/update.py`.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from minimoment.core.errors import InputError, capture_error, not_warmed_up_error
from minimoment.kernels.coefficients import Hyperparameters
from minimoment.kernels.formats import Format
from minimoment.step.adapter import check_inputs
from minimoment.step.backward import BackwardSteps, in_backward_error
from minimoment.step.description import Description, describe_parameter
from minimoment.step.inputs import StepInputs
from minimoment.step.kernel_cache import CachedKernel, KernelCache
from minimoment.step.optimizer import CommonOptimizer
from minimoment.step.options import (
    check_clipping,
    check_hyperparameters,
    check_settings,
    checked_hyperparameters,
    per_backward_pass,
)
from minimoment.step.parameters import ParameterInfo, TensorLayout
from minimoment.step.skips import SkipCounter
from minimoment.step.update import NormOf, measure_gradients, own_norm, update_parameters
from minimoment.torch import backward, engines
from minimoment.torch.adapter import ADAPTER
from minimoment.torch.callers import accelerate, scalers
from minimoment.torch.catalog import decay_groups
from minimoment.torch.checkpoints import VERSION, VERSION_KEY, pickles
from minimoment.torch.checkpoints import state_dict as state_dicts
from minimoment.torch.deferred_clip import DeferredClip
from minimoment.torch.device_ops import TorchOps
from minimoment.torch.graphs import CapturedKernels
from minimoment.torch.groups import ParamList, check_group_keys, state_options, with_gradients
from minimoment.torch.layouts import LayoutResolver
from minimoment.torch.registry import Group, GroupRecord, Registry, TensorRecord
from minimoment.torch.state import StateManager

Parameters = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]

_SWITCHES = ("fused", "foreach", "capturable", "differentiable", "amsgrad", "maximize")


class SquaredNorms(NamedTuple):
    """The sum of g² of each of some parameters, unscaled and before any clipping.

    Attributes:
        values: One float32 for each parameter, on their device. The next update overwrites them.
        all_reduced: They are already summed over the ranks that hold the other shards.
    """

    parameters: tuple[ParameterInfo, ...]
    values: Tensor
    all_reduced: bool


UpdateHook = Callable[[StepInputs, Sequence[SquaredNorms]], None]


class DeferredSteps(Protocol):
    """The handle of `minimoment.layerwise`, which takes the steps while it is on."""

    def remove(self) -> None: ...

    def _step(self, scaled: bool) -> None: ...


class Optimizer(CommonOptimizer, torch.optim.Optimizer):
    """AdamW in which elements may share their second moment v.

    Each subclass chooses which elements do, and documents the arguments.

    Attributes:
        max_grad_norm: As given; it may be changed between steps.
        grad_norm: The last step's gradient norm before clipping, if `max_grad_norm` is set.
            Under `layerwise` it is always set. After `step_in_backward()`, it is that of the last
            backward pass.
    """

    # Other libraries read these two attributes. `callers/` says who, and why the answer matters.
    defaults = accelerate.guarded_defaults
    _step_supports_amp_scaling = property(scalers.step_supports_amp_scaling)

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        momentum: bool = True,
        moments: str = "bf16",
        master_bits: int = 32,
        max_grad_norm: float | None = None,
        max_grad_ratio: float | Literal["auto"] | None = "auto",
        backend: str = "auto",
        seed: int = 0,
        model: nn.Module | None = None,
        blocks: Mapping[str, str] | None = None,
        factor_embeddings: bool = True,
        **switches: bool | None,
    ) -> None:
        _check_switches(switches)
        self.max_grad_norm, self._backend, self._momentum = max_grad_norm, backend, momentum
        self._set_max_grad_ratio(max_grad_ratio)
        check_clipping(self._algorithm, max_grad_norm, None)
        self.grad_norm: Tensor | None = None
        #: For `layerwise`'s predicted clip: each parameter's usual share of the squared norm.
        self._gradient_shares: dict[int, float] = {}
        defaults: dict[str, Any] = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
        }
        defaults |= {"moments": moments, "master_bits": master_bits, "seed": seed}
        self._check_group(defaults)
        if isinstance(params, Tensor):
            raise TypeError("Give the optimizer a module or a list of tensors, not one tensor.")
        if model is not None and not isinstance(model, nn.Module):
            raise TypeError(f"model= must be a torch.nn.Module, not a {type(model).__name__}.")
        whole_model = isinstance(params, nn.Module)
        if isinstance(params, nn.Module) and model is None:
            model = params
        self._registry = Registry(self._algorithm, model, blocks, factor_embeddings)
        self._init_unsaved_parts()
        given: list[Any] = decay_groups(params) if isinstance(params, nn.Module) else list(params)
        # torch calls add_param_group for each group. The registry gets them all at once below, so
        # that it warns once and can number the parameters in the model's order.
        self._building = True
        super().__init__(given, {**defaults, VERSION_KEY: VERSION})
        self._building = False
        pairs = [pair for group in self.param_groups for pair in _named(group)]
        _check_disjoint([], self.param_groups)
        self._record_groups(self.param_groups, self._registry.add(pairs, whole_model=whole_model))

    def _init_unsaved_parts(self) -> None:
        """The caches and helpers, which a pickle or a copy of the optimizer leaves out."""
        self._resolver = LayoutResolver(self._registry)
        self._params = ParamList(self._resolver)
        self._states = StateManager(self._momentum)
        self._kernels = self._new_kernel_cache()
        self._captured = CapturedKernels()
        self._skips = SkipCounter(self._registry.parameters)
        self._update_hooks: dict[int, UpdateHook] = OrderedDict()
        self._backward_steps: backward.TorchBackwardSteps | None = None
        self._layerwise: DeferredSteps | None = None
        self._deferred_clip: DeferredClip | None = None
        #: The norm at which the last step has clipped in a trainer's place.
        self._trainers_limit: float | None = None

    def _new_kernel_cache(self) -> KernelCache:
        return KernelCache(ADAPTER, self._algorithm, self._backend)

    def _check_group(self, group: Mapping[str, Any]) -> None:
        check_hyperparameters(group["lr"], group["betas"], group["eps"], group["weight_decay"])
        check_settings(self._backend, group["seed"], self._momentum)
        Format(moments=group["moments"], master_bits=group["master_bits"])
        self._check_keys(group)

    def _check_keys(self, group: Mapping[str, Any]) -> None:
        check_group_keys(group, self._algorithm, self._momentum)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. Its roles come from the model that the optimizer was built with."""
        if isinstance(param_group, dict):
            self._check_group({**self.defaults, **param_group})
        # torch insists that all groups have names or none. We fill in the missing names ourselves,
        # so the other groups are hidden from that check:
        # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/optim/optimizer.py#L1182
        others, self.param_groups = self.param_groups, []
        try:
            super().add_param_group(param_group)
        finally:
            self.param_groups = others
        param_group["seed"] = int(param_group["seed"])
        if not self._building:
            _check_disjoint(others, [param_group])
            self._record_groups([param_group], self._registry.add(_named(param_group)))
        others.append(param_group)
        if self._backward_steps:
            self._backward_steps._add_hooks(param_group["params"])

    def _record_groups(self, groups: Sequence[Group], members: Iterable[TensorRecord]) -> None:
        members = iter(members)
        for group in groups:
            own = [next(members) for _ in group["params"]]
            self._registry.groups.append(GroupRecord(group, group["params"], own))
        if not self._registry.named:
            return
        # Once any group has names, all get them. If the first has, so have all the earlier ones.
        records = self._registry.groups
        if "param_names" in records[0].group:
            records = records[-len(groups) :]
        for record in records:
            if "param_names" not in record.group:
                record.group["param_names"] = [m.parameters[0].name for m in record.members]

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return the closure's result."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # `GradScaler.step()` sets these two attributes for the length of this call:
        # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/amp/grad_scaler.py#L459
        loss_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if self._layerwise and not engines.is_start_up_step():
            self._layerwise._step(scaled=found_inf is not None)
            return loss
        self._gradient_shares = {}  # They would grow stale.
        params = self._params.gather(self.param_groups)
        gradients = [tensor.grad for tensor in params.tensors]
        if self._backward_steps:
            # The backward pass has done the updates. Only a gradient that was set by hand is left.
            self._backward_steps._on_step(scaled=found_inf is not None)
            if all(gradient is None for gradient in gradients):
                return loss
        elif found_inf is not None:
            accelerate.report_overflow(self, found_inf)
        clip = self._deferred_clip
        if clip and not clip.begin_step(gradients):
            clip = self._deferred_clip = None
        # With a limit of infinity, a trainer only asks for the norm.
        self._trainers_limit = clip.max_norm if clip and clip.max_norm < math.inf else None
        limits = [each for each in (self.max_grad_norm, self._trainers_limit) if each is not None]
        kernels = self._update(
            groups=self.param_groups,
            params=params,
            gradients=gradients,
            max_grad_norm=min(limits, default=None),
            need_norm=clip is not None,
            loss_scale=loss_scale,
            found_inf=found_inf,
        )
        if clip and kernels:
            clip.end_step(own_norm(kernels) if self.grad_norm is None else self.grad_norm)
        return loss

    @torch.no_grad()
    def _update(
        self,
        *,
        groups: Sequence[Group],
        params: StepInputs,
        gradients: Sequence[Tensor | None],
        max_grad_norm: float | None = None,
        need_norm: bool = False,
        norm_of: NormOf = own_norm,
        loss_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
        skip_nonfinite: bool = False,
        partial: bool = False,
    ) -> list[CachedKernel]:
        """Update these tensors, and return the kernels that did it.

        `step()` calls this once with every tensor. `step_in_backward()` and `layerwise` call it for
        each bucket of gradients, with `partial`.
        """
        self._check_options(groups)
        inputs = with_gradients(params, gradients, self.state)
        pairs = zip(inputs.tensors, inputs.gradients, strict=True)
        have_gradients = [tensor for tensor, gradient in pairs if gradient is not None]
        if not have_gradients:
            self._check_not_taken_over(params)
            if not _is_sharded(inputs):
                self.grad_norm = None if max_grad_norm is None else torch.zeros(())
                return []

        if capturing := TorchOps.is_capturing():
            self._check_capture(partial)
        kernels = self._kernels_for(inputs, groups)
        if not kernels:
            self.grad_norm = None
            return []
        if capturing:
            self._captured.add(kernels, groups)
        hyperparameters = self._hyperparameters(groups, kernels)

        # The kernels write through raw addresses, which autograd does not see. It must know, to
        # refuse a backward pass through weights that have changed since the forward pass.
        torch.autograd.graph.increment_version(have_gradients)
        self.grad_norm = update_parameters(
            kernels,
            gradients=inputs.gradients,
            hyperparameters=hyperparameters,
            all_reduce=ADAPTER.all_reduce,
            skips=self._skips,
            max_grad_norm=max_grad_norm,
            norm_of=norm_of,
            loss_scale=_float32_scalar(loss_scale),
            found_inf=_float32_scalar(found_inf),
            need_norm=need_norm or partial or bool(self._update_hooks),
            skip_nonfinite=skip_nonfinite,
            ends_step=not partial,
        )
        if self._update_hooks:
            self._call_update_hooks(inputs, kernels)
        return kernels

    def _measure(
        self,
        *,
        groups: Sequence[Group],
        params: StepInputs,
        gradients: Sequence[Tensor | None],
        loss_scale: Tensor | None,
    ) -> list[CachedKernel]:
        """The kernels of `_update`, with these gradients' `squared_norms`. Nothing is updated."""
        inputs = with_gradients(params, gradients, self.state)
        if all(gradient is None for gradient in gradients) and not _is_sharded(inputs):
            return []
        kernels = self._kernels_for(inputs, groups)
        measure_gradients(
            kernels,
            gradients=inputs.gradients,
            hyperparameters=self._hyperparameters(groups, kernels),
            all_reduce=ADAPTER.all_reduce,
            loss_scale=_float32_scalar(loss_scale),
        )
        return kernels

    def _check_options(self, groups: Sequence[Group]) -> None:
        """A user or a scheduler may have changed any option since the last step."""
        check_clipping(self._algorithm, self.max_grad_norm, self.max_grad_ratio)
        for group in groups:
            self._check_keys(group)

    def _kernels_for(self, inputs: StepInputs, groups: Sequence[Group]) -> list[CachedKernel]:
        """The cached kernels for these tensors. If there are none, make the state and build them.

        The list is empty if the step must not change any weight.
        """
        # ZeRO steps one partition at a time, and a backward pass one bucket, so each set of
        # tensors has its own key: its first tensor, and whether that steps alone or with the rest.
        # Turning `max_grad_norm` on gives a new key too, so that the check for it below is made.
        key = id(inputs.tensors[0]), len(inputs.tensors) == 1, self.max_grad_norm is None
        options = [state_options(group, self._momentum, self._passes) for group in groups]
        if kernels := self._kernels.get(key, inputs, options, self.state):
            return kernels

        check_inputs(ADAPTER, inputs)
        if TorchOps.is_capturing():
            raise not_warmed_up_error()
        self._captured.invalidate()
        if self.max_grad_norm is not None and (refusal := engines.clipping_conflict()):
            raise InputError(refusal)
        for tensor, layout, group, _ in inputs:
            self._states.ensure(tensor, layout, groups[group], self.state, self._passes)
        if engines.is_start_up_step():  # An engine steps once only to have the state allocated.
            return []
        return self._kernels.build(key, inputs, options, self.state)

    def _hyperparameters(
        self, groups: Sequence[Group], kernels: Sequence[CachedKernel]
    ) -> list[Hyperparameters]:
        """Each group's rate, betas, eps and decay as they are now."""
        result = []
        for group in groups:
            lr = group["lr"]
            keep_tensor = isinstance(lr, Tensor) and not _host_may_read(lr, kernels)
            numbers = checked_hyperparameters(
                lr=0.0 if keep_tensor else lr,
                betas=group["betas"],
                eps=group["eps"],
                weight_decay=group["weight_decay"],
                max_grad_ratio=self.max_grad_ratio,
                momentum=self._momentum,
            )
            if keep_tensor:
                numbers = numbers._replace(lr=_float32_scalar(lr))
            result.append(per_backward_pass(numbers, self._passes))
        return result

    def _check_capture(self, in_backward: bool) -> None:
        """Refuse the modes that cannot be captured in a CUDA graph."""
        if in_backward:
            raise capture_error("step_in_backward() is on", "Call remove() on its handle")
        if self._update_hooks:
            raise capture_error("watch() reads each step", "Call remove() on its handle")

    def _check_not_taken_over(self, params: StepInputs) -> None:
        for tensor, layout, *_ in params:
            if backward.handle_of(tensor) not in (None, self._backward_steps):
                raise InputError(
                    f"Another optimizer steps {layout.name} in the backward pass, and leaves no "
                    "gradient for this one. Call remove() on its handle, or take over with "
                    "step_in_backward()."
                )

    def _drop_kernels(self) -> None:
        self._captured.invalidate()
        self._kernels.clear()

    def _layouts(self) -> list[list[TensorLayout]]:
        """Each group's tensors, with the parts of the parameters that they hold now."""
        return [self._resolver.resolve(group) for group in self.param_groups]

    def register_update_hook(self, hook: UpdateHook) -> RemovableHandle:
        """Call `hook(inputs, norms)` after each update. `minimoment.watch` is built on this.

        An update is a whole `step()`, one of ZeRO's partitions, or one bucket under
        `step_in_backward()` or `layerwise`. The hook gets the update's tensors with their
        gradients, and the squared norms that the kernels have summed on the way. It changes no
        result.
        """
        handle = RemovableHandle(self._update_hooks)
        self._update_hooks[handle.id] = hook
        return handle

    def _call_update_hooks(self, inputs: StepInputs, kernels: Sequence[CachedKernel]) -> None:
        norms = [
            SquaredNorms(each.parameters, each.squared_norms, bool(each.process_groups))
            for each in kernels
        ]
        for hook in list(self._update_hooks.values()):
            hook(inputs, norms)

    @property
    def steps_in_backward(self) -> bool:
        """Whether `step_in_backward()` is on."""
        return self._backward_steps is not None

    def step_in_backward(self, *, accumulate: int = 1, scaler: Any = None) -> BackwardSteps:
        """Update the parameters as their gradients become complete, and free the gradients.

        It works in one process and under FSDP2. Returns a handle whose `remove()` undoes this.

        Args:
            accumulate: The backward passes before each `step()`. With 1, the weights are those of
                the ordinary step. With N, no sum of gradients is kept: each pass is a small step,
                at a rate of lr / sqrt(N), with each beta ** (1 / N) and 1 / N of the decay.
            scaler: The `GradScaler` that scales the loss. A tensor whose gradient overflows is left
                alone for that pass, and the scaler is told at `scaler.step(optimizer)`.
        """
        if self._layerwise:
            raise in_backward_error("layerwise as well", "Call remove() on its handle")
        new, old = backward.TorchBackwardSteps(self, accumulate, scaler), self._backward_steps
        if old and (old._accumulate, old._scaler) == (new._accumulate, new._scaler):
            return old
        new._install()
        self._backward_steps = new
        return new

    def describe(self) -> Description:
        """Each parameter's role, blocks and state bytes, as rows that print as a table."""
        rows: dict[int, Any] = {}
        for group, pairs in zip(self.param_groups, self._layouts(), strict=True):
            for tensor, layout in pairs:
                trained = tensor.requires_grad or self.state.get(tensor)
                form = (
                    state_options(group, self._momentum).format_of(tensor, layout)
                    if trained
                    else None
                )
                rows |= {f.info.ordinal: describe_parameter(f.info, form) for f in layout.fragments}
        return Description(rows[ordinal] for ordinal in sorted(rows))

    def state_dict(self) -> dict[str, Any]:
        """The state, in a form that `torch.load(weights_only=True)` reads."""
        return state_dicts.save(self)

    @torch.compiler.disable
    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our state in any format, or that of torch's or bitsandbytes' AdamW.

        A refusal changes nothing.
        """
        state_dicts.load(self, state_dict)

    @torch.no_grad()
    def export_state_dict(self, *, master_weights: bool = False) -> dict[str, Any]:
        """A copy of the state that `torch.optim.AdamW` over the same groups loads and goes on from.

        Both moments are fp32, with each parameter's shape and sharding. A shared v is spread over
        its elements. The flat buffers of ZeRO and FSDP1 are refused.

        Args:
            master_weights: Add a key of this name. It has the fp32 weight of each parameter that
                has a remainder, under the parameter's number in the state.
        """
        return state_dicts.export_for_adamw(self, master_weights)

    def __getstate__(self) -> dict[str, Any]:
        self._layouts()
        own = ["max_grad_norm", "max_grad_ratio", "grad_norm", "skipped_steps"]
        own += ["_backend", "_momentum", "_building", "_registry", "_gradient_shares"]
        return {**super().__getstate__(), **{key: getattr(self, key) for key in own}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_registry" not in state:
            return super().__setstate__(state)  # torch's own `load_state_dict` calls this too.
        state = pickles.migrate(state)
        skipped = state.pop("skipped_steps")
        super().__setstate__({"_gradient_shares": {}, **state})
        for record in self._registry.groups:
            for tensor, member in zip(record.tensors, record.members, strict=True):
                member.identity = id(tensor)
        self._set_max_grad_ratio(self.max_grad_ratio)
        self._init_unsaved_parts()
        self._skips.host_count = skipped


def _is_sharded(inputs: StepInputs) -> bool:
    """If so, even a rank without gradients must join the all-reduce."""
    return any(layout.process_groups for layout in inputs.layouts)


def _host_may_read(lr: Tensor, kernels: Sequence[CachedKernel]) -> bool:
    """Reading an accelerator's tensor makes the host wait, and a graph would keep its value."""
    needed_on_cpu = lr.is_cpu or any(each.ops.kind == "cpu" for each in kernels)
    return needed_on_cpu and not TorchOps.is_capturing()


def _float32_scalar(value: Any) -> Tensor | None:
    if value is None:
        return None
    return torch.as_tensor(ADAPTER.local(value)).to(torch.float32).reshape(())


def _check_switches(switches: Mapping[str, Any]) -> None:
    """Accept the switches of `torch.optim.AdamW` as far as they change no result."""
    for name, value in switches.items():
        if name not in _SWITCHES:
            raise TypeError(f"The optimizer got an unexpected keyword argument {name!r}.")
        if value and name not in ("fused", "foreach", "capturable"):
            raise InputError(f"minimoment has no {name}=True. Use torch.optim.AdamW for it.")


def _check_disjoint(old: Sequence[Group], new: Sequence[Group]) -> None:
    each = [set(map(id, group["params"])) for group in new]
    ids, earlier = set().union(*each), chain.from_iterable(map(itemgetter("params"), old))
    if len(ids) < sum(map(len, each)) or not ids.isdisjoint(map(id, earlier)):
        raise InputError("Some parameters appear in more than one parameter group.")


def _named(group: Group) -> list[tuple[str | None, Tensor]]:
    names = group.get("param_names") or [None] * len(group["params"])
    return list(zip(names, group["params"], strict=True))
