"""The three optimizers. They differ only in which elements share a second moment v."""

from minimoment.torch.base import Optimizer


class AdamW(Optimizer):
    """AdamW with narrow moments: one v for each element.

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        w = w * (1 - lr * weight_decay) - lr * m_hat / (sqrt(v_hat) + eps)

    where the hats are Adam's bias corrections. Arithmetic is fp32, and every lossy store rounds
    stochastically.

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
        switches: torch's `fused` and `foreach`, which change nothing, and its others if false.
    """

    _algorithm = "adamw"


class AdamFactored(Optimizer):
    """AdamW with v factored as in Adafactor: one value for each row and each column of a matrix.

        r = beta2 * r + (1 - beta2) * mean(g**2, over each row)
        c = beta2 * c + (1 - beta2) * mean(g**2, over each column)
        v[i, j] = r[i] * c[j] / mean(c)

    The update of a matrix's element is clamped to 10 * lr. Vectors are treated as in `AdamMini`.
    The arguments are those of `AdamW`.

    >>> import torch, minimoment as mm
    >>> mm.AdamFactored(torch.nn.Linear(4, 2), moments="fp8").describe()[0].blocks
    6
    """

    _algorithm = "factored"


class AdamMini(Optimizer):
    """Adam-mini (arXiv 2406.16793): one v for each block of a parameter.

        v[block] = beta2 * v[block] + (1 - beta2) * mean(g**2, over the block)

    A block is an attention head of a query or key, a token of an embedding, or an output neuron.

    >>> import torch, minimoment as mm
    >>> mm.AdamMini(torch.nn.MultiheadAttention(32, 4)).describe()[0].blocks
    40

    Args:
        blocks: Shell patterns over parameter names, each to "element", "neuron", "head" or
            "tensor". The first that matches wins. The other arguments are those of `AdamW`.
    """

    _algorithm = "mini"


def optimizer_class(algorithm: str) -> type[Optimizer]:
    """The class of a row of `core.optimizers.OPTIMIZERS`."""
    return Optimizer._for_algorithm(algorithm, __name__)
