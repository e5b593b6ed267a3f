"""Drives DeepSpeed as the Trainer and Accelerate do. No other file of verify imports DeepSpeed."""

import copy
import inspect
import os
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from importlib import import_module
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from minimoment.tools.verify.job import CouldNotRun, VerifyJob
from minimoment.tools.verify.model import TinyModel
from minimoment.tools.verify.probe import Probe, engine_optimizer

DEEPSPEED_VERSION: str = deepspeed.__version__


def _internal(module: str, name: str) -> Any:
    """Look up a name that is not in DeepSpeed's public API, and that some releases may lack."""
    try:
        return getattr(import_module(module), name)
    except (ImportError, AttributeError):
        raise CouldNotRun(
            f"verify needs {module}.{name}, which DeepSpeed {DEEPSPEED_VERSION} lacks."
        ) from None


def connect(rendezvous: str | None, timeout: float) -> None:
    """Join the other ranks at `rendezvous`, or without one, at the launcher's MASTER_ADDR."""
    accelerator = get_accelerator()
    if device_kind() == "cpu":
        # `build_shm_op` would compile for minutes an op that only inference needs:
        # https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/comm/torch.py#L74
        _internal("deepspeed.ops", "__compatible_ops__")["deepspeed_shm_comm"] = False
        # `_do_sanity_check` refuses a CPU without native fp16, where torch is merely slower:
        # https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/engine.py#L2185
        accelerator.is_fp16_supported = lambda: True
        finish_gathers_in_order()
    accelerator.set_device(int(os.environ["LOCAL_RANK"]))
    deepspeed.init_distributed(
        auto_mpi_discovery=False,
        init_method=rendezvous,
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=timedelta(seconds=timeout),
    )


def finish_gathers_in_order() -> None:
    """Make each gather complete before the next begins, as on a GPU's stream.

    Older releases of DeepSpeed wait only for the last of several gathers, which gloo's threads may
    finish first. In 0.20.3, `_allgather_params_coalesced` waits for all of them:
    https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/zero/partition_parameters.py#L2113

    Call this before DeepSpeed connects, because `TorchBackend.__init__` stores the function:
    https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/comm/torch.py#L252
    """

    def gather_and_wait(gather: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        work = gather(*args, **kwargs)
        if work is not None:
            work.wait()
        return work

    for name in ("all_gather", "all_gather_into_tensor"):
        setattr(torch.distributed, name, partial(gather_and_wait, getattr(torch.distributed, name)))


def device_kind() -> str:
    return str(get_accelerator().device_name())


def _offloads_optimizer(config: dict[str, Any]) -> bool:
    zero = config.get("zero_optimization") or {}
    device = (zero.get("offload_optimizer") or {}).get("device", "none")
    return device != "none" or bool(zero.get("cpu_offload"))


class DeepSpeedRun:
    """The tiny model under `deepspeed.initialize`, with the job's optimizer or with the probe.

    Attributes:
        optimizer: None if DeepSpeed builds it from the config's "optimizer" section.
        missing_op: If torch's Adam stands in for an optimizer of DeepSpeed that is not compiled,
            the name of that optimizer.
    """

    def __init__(self, job: VerifyJob, *, probe: bool, accumulation: int | None = None) -> None:
        self._job, self._config = job, copy.deepcopy(job.config)
        self.accumulation = accumulation or job.accumulation
        self._config["gradient_accumulation_steps"] = self.accumulation
        self.missing_op: str | None = None
        if probe:
            self._config.pop("optimizer", None)
            self._config["zero_allow_untested_optimizer"] = True
            self._config["zero_force_ds_cpu_optimizer"] = False
        sharding = nullcontext()
        if job.sharded_loading:
            sharding = deepspeed.zero.Init(config_dict_or_path=copy.deepcopy(self._config))
        with sharding:
            self._model = TinyModel(job.reentrant)
        self.optimizer: Any = Probe(self._model) if probe else self._choose_optimizer()
        self._engine, *_ = deepspeed.initialize(
            model=self._model,
            optimizer=self.optimizer,
            model_parameters=None if self.optimizer else list(self._model.parameters()),
            config=self._config,
        )
        self.device = self._engine.device
        self.stage = int(self._engine.zero_optimization_stage())
        self.clip = float(self._engine.gradient_clipping())
        self.dtype: torch.dtype = next(self._model.parameters()).dtype

    def _choose_optimizer(self) -> Any:
        """The optimizer that the Trainer and Accelerate would pass. It may edit the config."""
        config, offloaded = self._config, _offloads_optimizer(self._config)
        if "optimizer" in config:
            params = config["optimizer"]["params"]
            is_adam = config["optimizer"]["type"].lower() in ("adam", "adamw")
            op = "DeepSpeedCPUAdam" if offloaded else "FusedAdam"
            if is_adam and not params.get("torch_adam") and not self._can_load(op):
                params.pop("fp32_optimizer_states", None)
                params.setdefault("weight_decay", 0.0)
                params["torch_adam"] = True
            return None
        optimizer = engine_optimizer(self._job, self._model)
        if not offloaded or not config.get("zero_force_ds_cpu_optimizer", True):
            return optimizer
        # Accelerate's `map_pytorch_optim_to_deepspeed` replaces an offloaded optimizer with
        # DeepSpeedCPUAdam. Its decay is decoupled only if the optimizer was torch's AdamW:
        # https://github.com/huggingface/accelerate/blob/v1.16.0/src/accelerate/utils/deepspeed.py#L29
        decoupled = isinstance(optimizer, torch.optim.AdamW)
        if self._can_load("DeepSpeedCPUAdam"):
            cls = _internal("deepspeed.ops.adam", "DeepSpeedCPUAdam")
            return cls(optimizer.param_groups, adamw_mode=decoupled)
        config["zero_force_ds_cpu_optimizer"] = False
        kept = ("params", "lr", "betas", "eps", "weight_decay")
        groups = [{key: g[key] for key in kept if key in g} for g in optimizer.param_groups]
        return (torch.optim.AdamW if decoupled else torch.optim.Adam)(groups)

    def _can_load(self, name: str) -> bool:
        """Whether this optimizer is compiled on all ranks, or may be. Else sets `missing_op`."""
        op = {"DeepSpeedCPUAdam": "cpu_adam", "FusedAdam": "fused_adam"}[name]
        built = _internal("deepspeed.git_version_info", "installed_ops").get(op, False)
        info = import_module("deepspeed.git_version_info")
        built = built and getattr(info, "accelerator_name", device_kind()) == device_kind()
        # Every rank must take the same path.
        built_everywhere = torch.tensor(int(built), device=get_accelerator().current_device_name())
        torch.distributed.all_reduce(built_everywhere, torch.distributed.ReduceOp.MIN)
        if not (built_everywhere or self._job.compile_ops):
            self.missing_op = name
        return self.missing_op is None

    def step(self, batches: Iterable[tuple[Tensor, Tensor]], loss_factor: float) -> bool:
        """Take one step, and return whether DeepSpeed skipped it for an overflow.

        Like the Trainer, it scales the loss itself, marks the last micro-batch, and steps once.
        """
        engine = self._engine
        skipped_before = engine.skipped_steps
        # `backward` divides the loss by the accumulation, unless this keyword turns that off.
        has_scale_wrt_gas = "scale_wrt_gas" in inspect.signature(engine.backward).parameters
        for number, tensors in enumerate(batches, 1):
            loss = engine(*(tensor.to(self.device) for tensor in tensors)) * loss_factor
            engine.set_gradient_accumulation_boundary(is_boundary=number == self.accumulation)
            if has_scale_wrt_gas:
                engine.backward(loss, scale_wrt_gas=False)
            else:
                engine.backward(loss * self.accumulation)
        engine.step()
        return bool(engine.skipped_steps > skipped_before)

    def weights(self) -> Tensor:
        """This rank's whole weights, as one float32 vector."""
        parameters = list(self._model.parameters())
        with deepspeed.zero.GatheredParameters(parameters, enabled=self.stage == 3):
            return torch.cat([parameter.detach().float().flatten() for parameter in parameters])

    def close(self) -> None:
        self._engine.destroy()
        if (self._config.get("zero_optimization") or {}).get("zero_hpz_partition_size", 1) > 1:
            # The next engine's `_create_zero_param_parallel_group` asserts that this is None:
            # https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/utils/groups.py#L985
            name = "_ZERO_PARAM_INTRA_PARALLEL_GROUP"
            _internal("deepspeed.utils.groups", name)
            setattr(import_module("deepspeed.utils.groups"), name, None)
