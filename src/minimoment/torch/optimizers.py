"""The optimizers. The three Adams differ only in which elements share a second moment v."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from minimoment.core.errors import InputError, capture_error
from minimoment.kernels.coefficients import Hyperparameters
from minimoment.step.kernel_cache import CachedKernel
from minimoment.step.options import check_muon_beta
from minimoment.torch.base import Optimizer, Parameters
from minimoment.torch.checkpoints import torch_muon
from minimoment.torch.groups import muon_beta_of
from minimoment.torch.muon.kernel_cache import MuonKernelCache
from minimoment.torch.registry import Group


class AdamW(Optimizer):
    """AdamW with narrow moments: one v for each element.

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        w = w * (1 - lr * weight_decay) - lr * m_hat / (sqrt(v_hat) + eps)

    where the hats are Adam's bias corrections. Arithmetic is fp32, and every lossy store rounds
    stochastically.

    Examples:
        >>> import torch, minimoment as mm
        >>> model = torch.nn.Linear(4, 2)
        >>> optimizer = mm.AdamW(model, lr=1e-3)
        >>> model(torch.ones(4)).sum().backward()
        >>> optimizer.step()

    Args:
        params: A module, whose trainable parameters are taken and whose biases and norms are left
            undecayed; or anything that `torch.optim` accepts, which decays as given.
        momentum: False stores no first moment, and steps as with beta1 = 0.
        moments: "fp32", "bf16", or "fp8" for 8-bit momentum.
        master_bits: The precision of a 16-bit weight: 32, 24 or 20 with a remainder in the state,
            or 16 with stochastic rounding alone.
        max_grad_norm: Clip the global gradient norm inside the step, and skip a step whose norm is
            not finite. The gradients themselves are left as they are.
        max_grad_ratio: Scale a tensor's gradient down to this many times its usual RMS. It needs a
            shared v. The default is 10 for `AdamFactored`, and otherwise None, which is off.
        backend: "auto", "numba", "triton" or "portable".
        seed: Seeds the rounding. It must be the same on all ranks.
        model: The model to read names and roles from, when `params` is not the model itself.
        switches: torch's `fused`, `foreach` and `capturable` are accepted, and change nothing.
            `amsgrad`, `maximize` and `differentiable` must be false.
    """

    _algorithm = "adamw"


class AdamFactored(Optimizer):
    """AdamW with v factored as in Adafactor: one value for each row and each column of a matrix.

        r = beta2 * r + (1 - beta2) * mean(g**2, over each row)
        c = beta2 * c + (1 - beta2) * mean(g**2, over each column)
        v[i, j] = r[i] * c[j] / mean(c)

    The update of a matrix's element is clamped to 10 * lr.
    A bias keeps a v for each element, and any other vector a single v.

    Examples:
        >>> import torch, minimoment as mm
        >>> mm.AdamFactored(torch.nn.Linear(4, 2), moments="fp8").describe()[0].blocks
        6

    Args:
        factor_embeddings: False keeps a v for each element of the embeddings and the output head,
            which pre-trains to a slightly lower loss. The other arguments are those of `AdamW`.
    """

    _algorithm = "factored"


class AdamMini(Optimizer):
    """Adam-mini (arXiv 2406.16793): one v for each block of a parameter.

        v[block] = beta2 * v[block] + (1 - beta2) * mean(g**2, over the block)

    A block is an attention head of a query or key, a token of an embedding, or an output neuron.

    Examples:
        >>> import torch, minimoment as mm
        >>> mm.AdamMini(torch.nn.MultiheadAttention(32, 4)).describe()[0].blocks
        40

    Args:
        blocks: Shell patterns over parameter names, each to "element", "neuron", "head" or
            "tensor". The first that matches wins. The other arguments are those of `AdamW`.
    """

    _algorithm = "mini"


class Muon(Optimizer):
    """Muon for a model's hidden matrices, and `AdamFactored` for the rest.

        m = muon_beta * m + (1 - muon_beta) * g
        o = newton_schulz(muon_beta * m + (1 - muon_beta) * g)
        w = w * (1 - lr * weight_decay) - lr * 0.2 * sqrt(max(rows, columns)) * o

    This is `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`, so AdamW's rate and decay
    carry over. Each expert, and each part of a fused QKV or gate-up weight, is a matrix of its own.

    Examples:
        >>> import torch, minimoment as mm
        >>> [row.matrices for row in mm.Muon(torch.nn.MultiheadAttention(32, 4)).describe()]
        [3, 0, 1, 0]

    Args:
        muon_beta: The decay of the hidden matrices' momentum. `betas[0]` is that of the rest.
            A group may call it `momentum`, as torch does.
        options: The keyword arguments of `AdamFactored`, and `blocks`: shell patterns over
            names, each to "muon" or "factored". The first that matches wins.
    """

    _algorithm = "muon"

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        muon_beta: float = 0.95,
        **options: Any,
    ) -> None:
        if isinstance(beta := options.get("momentum"), float):
            raise InputError(f"momentum is True or False here. Write muon_beta={beta}.")
        check_muon_beta(muon_beta)
        super().__init__(params, lr, betas, eps, weight_decay, **options)
        for group in (self.defaults, *self.param_groups):
            group.setdefault("muon_beta", muon_beta)

    def _new_kernel_cache(self) -> MuonKernelCache:
        return MuonKernelCache(self._registry, self._backend)

    def _hyperparameters(
        self, groups: Sequence[Group], kernels: Sequence[CachedKernel]
    ) -> list[Hyperparameters]:
        """Every group twice: as it is, then with `muon_beta` as beta1 for its hidden matrices."""
        hidden = [{**group, "betas": (muon_beta_of(group), group["betas"][1])} for group in groups]
        return super()._hyperparameters([*groups, *hidden], kernels)

    def _check_capture(self, in_backward: bool) -> None:
        raise capture_error("Muon's step is not made for it")

    def _check_keys(self, group: Mapping[str, Any]) -> None:
        super()._check_keys(group)
        beta = check_muon_beta(muon_beta_of(group))
        default = vars(self).get("defaults", {}).get("muon_beta")
        if group.get("muon_beta", beta) not in (beta, default):
            raise InputError(
                f"A group has momentum={beta} and muon_beta={group['muon_beta']}, which are two "
                "names for one option. Set only one of them."
            )

    def load_state_dict(self, state_dict: Any) -> None:
        """As for the other optimizers. It also takes the moments, and no options, from a state dict
        of `torch.optim.Muon`, or from a list of that and the state dict of the AdamW beside it.
        """
        if torch_muon.is_torch_muon(state_dict):
            self._layouts()
            state_dict = torch_muon.as_adamw(state_dict, self.param_groups, self._registry)
        super().load_state_dict(state_dict)


def optimizer_class(algorithm: str) -> type[Optimizer]:
    """The class of a row of `core.algorithms.OPTIMIZERS`."""
    return Optimizer._for_algorithm(algorithm, __name__)
