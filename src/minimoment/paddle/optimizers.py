"""The three optimizers. They differ only in which elements share a second moment v."""

from minimoment.paddle.base import Optimizer


class AdamW(Optimizer):
    """AdamW with narrow moments: one v for each element.

    The positional arguments are those of `paddle.optimizer.AdamW`, with its defaults.

    >>> import paddle
    >>> from minimoment.paddle import AdamW
    >>> model = paddle.nn.Linear(4, 2)
    >>> optimizer = AdamW(learning_rate=1e-3, parameters=model)
    >>> model(paddle.ones([4])).sum().backward()
    >>> optimizer.step()

    Args:
        parameters: A layer, whose trainable parameters are taken and whose biases and norms are
            left undecayed unless `apply_decay_param_fun` is given; or parameters or groups.
        multi_precision: Keep 16-bit weights to 32 bits. `paddle.amp.decorate` sets it at O2.
        momentum: False stores no first moment, and steps as with beta1 = 0.
        moments: "fp32", "bf16", or "fp8" for 8-bit momentum.
        master_bits: The precision of a 16-bit weight: 32, 24 or 20 with a remainder in the state,
            or 16 with stochastic rounding alone. By default 32 with `multi_precision`, else 16.
        max_grad_ratio: Scale a tensor's gradient down to this many times its usual RMS. It needs a
            shared v. The default is 10 for `AdamFactored`, and otherwise None, which is off.
        backend: "auto", "numba", "triton" or "portable".
        seed: Seeds the rounding. It must be the same on all ranks.
        model: The layer to read names and roles from, when `parameters` is not the layer itself.
    """

    _algorithm = "adamw"


class AdamFactored(Optimizer):
    """AdamW with v factored as in Adafactor: one value for each row and each column of a matrix.

    The update of a matrix's element is clamped to 10 times the learning rate.
    A bias keeps a v for each element, and any other vector a single v.
    The arguments are those of `AdamW`.

    >>> import paddle
    >>> AdamFactored(parameters=paddle.nn.Linear(4, 2)).describe()[0].blocks
    6
    """

    _algorithm = "factored"


class AdamMini(Optimizer):
    """Adam-mini (arXiv 2406.16793): one v for each block of a parameter.

    A block is an attention head of a query or key, a token of an embedding, or an output neuron.

    >>> import paddle
    >>> AdamMini(parameters=paddle.nn.MultiHeadAttention(32, 4)).describe()[0].blocks
    4

    Args:
        blocks: Shell patterns over parameter names, each to "element", "neuron", "head" or
            "tensor". The first that matches wins. The other arguments are those of `AdamW`.
    """

    _algorithm = "mini"


def optimizer_class(algorithm: str) -> type[Optimizer]:
    """The class of a row of `core.algorithms.OPTIMIZERS`."""
    return Optimizer._for_algorithm(algorithm, __name__)
