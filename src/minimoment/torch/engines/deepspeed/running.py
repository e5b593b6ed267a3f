"""A view of a running `DeepSpeedEngine`, through which `watch` reads it."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from torch import Tensor

from minimoment.core.introspection import caller_variables, calling_objects, live_instances
from minimoment.core.shards import FlatShard
from minimoment.step.parameters import Fragment, Layout, ParameterInfo, TensorLayout
from minimoment.torch.engines.base import Originals
from minimoment.torch.engines.deepspeed.errors import reading_internals
from minimoment.torch.engines.deepspeed.partitions import stage_1_or_2_layout, stage_3_layouts

_ENGINE_MODULE = "deepspeed.runtime.engine"


class RunningEngine:
    """Wraps the engine that `deepspeed.initialize` has returned.

    Attributes:
        optimizer: The torch optimizer.
        wrapper: DeepSpeed's optimizer around it, which unscales, clips or skips. It may be None.
    """

    def __init__(self, engine: Any) -> None:
        with reading_internals():
            self._engine = engine
            self.model = engine.module
            self.optimizer = engine.basic_optimizer
            self.wrapper = None if engine.optimizer is self.optimizer else engine.optimizer
            self.config = engine._config._param_dict
            self.stage = engine.zero_optimization_stage()
            self.steps_taken: int = engine.global_steps

    @classmethod
    def alive(cls) -> Iterator["RunningEngine"]:
        """The engines in this process that have an optimizer. One that is calling comes first.

        They have to be searched for, because neither a model nor an optimizer links to its engine.
        """
        module: Any = sys.modules.get(_ENGINE_MODULE)
        if module is None:
            return

        def engines() -> Iterator[object]:
            for caller in calling_objects(_ENGINE_MODULE):
                if issubclass(type(caller), module.DeepSpeedEngine):
                    yield caller
            # The slow search, for a script that calls `loss.backward()` itself.
            yield from live_instances(module.DeepSpeedEngine)

        for engine in engines():
            if vars(engine).get("basic_optimizer"):
                yield cls(engine)

    @property
    def loss_scale(self) -> float | None:
        with reading_internals():
            if not self._engine.fp16_enabled():
                return None
            scaler: Any = getattr(self.wrapper, "loss_scale_config", self.wrapper)
            return float(scaler.cur_scale)

    def is_unscaled_loss(self, root: object) -> bool:
        """Whether the engine is running autograd from `root` without having scaled that loss.

        At stage 0, `DeepSpeedEngine.backward` of 0.20.3 does not multiply by the loss scale, though
        the step divides by it. Only its local variable `gas_scaled_loss` shows that:
        https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/engine.py#L3679-L3693
        """
        if (self.loss_scale or 1) <= 1:
            return False
        return any(loss is root for loss in caller_variables("gas_scaled_loss", [_ENGINE_MODULE]))

    @staticmethod
    def grad_scale_argument(keywords: Mapping[str, Any]) -> float | None:
        """The factor on the gradients, if ZeRO-3 passes one to DeepSpeedCPUAdam's `step()`.

        `keywords` are those of that call, which `_optimizer_step` makes:
        https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/zero/stage3.py#L1373
        """
        return keywords.get("grad_scale")

    def masters(self, infos: Mapping[int, ParameterInfo]) -> list[TensorLayout]:
        """The master weights that are stepped in place of the parameters, with their layouts.

        `infos` has each parameter's info under the parameter's id.
        """
        wrapper = self.wrapper
        if wrapper is None:
            return []

        def with_infos(parameters: Iterable[Tensor]) -> Originals:
            return [(parameter, infos[id(parameter)]) for parameter in parameters]

        with reading_internals():
            if self.stage == 3:
                return list(stage_3_layouts(wrapper, with_infos(chain(*wrapper.fp16_groups))))
            if hasattr(wrapper, "bit16_groups"):  # ZeRO-1 and ZeRO-2
                flats, groups = wrapper.single_partition_of_fp32_groups, wrapper.bit16_groups
            elif hasattr(wrapper, "bf16_groups"):  # BF16_Optimizer
                flats, groups = wrapper.fp32_groups_flat_partition, wrapper.bf16_groups
            elif hasattr(wrapper, "fp32_groups_flat"):  # stage 0 in 16 bits, with FusedAdam
                pairs = zip(wrapper.fp32_groups_flat, wrapper.fp16_groups, strict=True)
                return [(flat, _concatenated(with_infos(group))) for flat, group in pairs]
            else:  # stage 0 in 16 bits, with one master for each parameter
                pairs = zip(chain(*wrapper.fp32_groups), chain(*wrapper.fp16_groups), strict=True)
                return [(master, _concatenated(with_infos([weight]))) for master, weight in pairs]
            pairs = zip(flats, groups, strict=True)
            return [(flat, stage_1_or_2_layout(flat, with_infos(group))) for flat, group in pairs]


def _concatenated(parameters: Originals) -> Layout:
    """The layout of a tensor that holds these parameters whole, one after another."""
    fragments, offset = [], 0
    for parameter, info in parameters:
        fragments.append(Fragment(info, FlatShard(0, parameter.numel()), offset))
        offset += parameter.numel()
    return Layout(tuple(fragments))
