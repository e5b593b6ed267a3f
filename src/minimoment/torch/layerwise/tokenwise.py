"""Finds the parts of a block that treat each token alone, and proves it on a few tokens."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from minimoment.torch import dispatch
from minimoment.torch.layerwise.patching import Uncopied

_NAMES = re.compile(r"(mlp|ffn|feed_?forward|experts?|norm|(^|_)(ln|ff))_?\d*$", re.IGNORECASE)
_CLASSES = re.compile(r"(MLP|Mlp|FFN?|FeedForward|Experts?|Norm|NormGated)$")
#: transformers records these modules' outputs by hooks, which must see all tokens at once.
_RECORDED_NAMES = re.compile(r"router|expert")
_RECORDED_CLASSES = re.compile(r"Router|Gating|TopK|Attention")
_MIXING_OPERATORS = re.compile(r"convolution|batch_norm|group_norm")


def find_candidates(block: nn.Module) -> Iterator[nn.Module]:
    """The outermost MLPs, experts and norms inside a block, judged by their names."""
    for name, child in block.named_children():
        if (
            (_NAMES.search(name) or _CLASSES.search(type(child).__name__))
            and not isinstance(child, nn.ModuleList | nn.ModuleDict)
            and not _holds_recorded_module(child)
        ):
            yield child
        # A PEFT layer may change its base layer's weights for just the time of its own call.
        elif not hasattr(child, "base_layer"):
            yield from find_candidates(child)


def _holds_recorded_module(module: nn.Module) -> bool:
    return any(
        _RECORDED_NAMES.search(name) or _RECORDED_CLASSES.search(type(inner).__name__)
        for name, inner in module.named_modules()
    )


def has_dropout(module: nn.Module) -> bool:
    return any(isinstance(m, nn.Dropout) and m.training and m.p > 0 for m in module.modules())


def is_tokenwise(
    module: nn.Module, run: Callable[[Sequence[Tensor], bool], Tensor], rows: Sequence[Tensor]
) -> bool:
    """Whether chunks give the module's own result. Fake tensors prove only the shapes.

    Args:
        run: Calls the module on some rows of its inputs: as one sequence, or if its second
            argument is true, as a batch of two.
        rows: The module's tensor arguments, with one row for each token.
    """
    fake = dispatch.is_fake(rows[0])
    if any(hasattr(weight, "device_mesh") for weight in module.parameters()):
        return False  # Its ranks would have to agree on the chunks.
    if not fake and _has_inner_hooks(module):
        return False
    try:
        with _leaving_no_trace(module) as buffers_kept:
            samples = [_sample(each) for each in rows]
            copies = [each.clone() for each in samples]
            with dispatch.Forbidding(_is_random_or_mixing):
                whole = run(copies, True)
                chunks = [run([x[part].clone() for x in samples], False) for part in _PARTS]
                # A NaN shows any path between tokens, even one whose weights are still zero.
                samples[0][_POISONED] = torch.nan
                poisoned = run(samples, False)
            in_chunks = torch.cat(chunks)
            if in_chunks.shape != whole.shape or any(map(dispatch.version, copies)):
                return False
            poisoned[_POISONED] = 0
            return fake or (
                buffers_kept() and bool(poisoned.isfinite().all()) and _close(in_chunks, whole)
            )
    except Exception:  # It cannot take so few tokens, or it ran a forbidden operator.
        return False


_TOKENS = 8
_PARTS = (slice(0, 3), slice(3, _TOKENS))
_POISONED = 4


def _sample(rows: Tensor) -> Tensor:
    """A few tokens. Their values are random, because the real ones may all be padding."""
    if not rows.is_floating_point():
        return rows[torch.arange(_TOKENS, device=rows.device) % len(rows)]
    generator = torch.Generator().manual_seed(0)
    return torch.randn(_TOKENS, *rows.shape[1:], generator=generator, device="cpu").to(rows)


def _close(actual: Tensor, expected: Tensor) -> bool:
    """The bound allows for products in bf16, whose rounding depends on the number of tokens."""
    actual, expected = actual.float(), expected.float()
    return bool((actual - expected).norm() <= 0.02 * expected.norm())


def _is_random_or_mixing(operator: Any) -> bool:
    random = torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())
    return random or bool(_MIXING_OPERATORS.search(str(operator)))


def _has_inner_hooks(module: nn.Module) -> bool:
    """Whether someone else watches the layers inside, and would see chunks."""
    inner = [each for each in module.modules() if each is not module]
    hooks = [hook for each in inner for hook in dispatch.forward_hooks(each)]
    return not all(isinstance(hook, Uncopied) for hook in hooks)


@contextmanager
def _leaving_no_trace(module: nn.Module) -> Iterator[Callable[[], bool]]:
    """Lend the module copies of its buffers. Yields a function: do they still have their values?"""
    buffers = [(m, *named) for m in module.modules() for named in m.named_buffers(recurse=False)]
    # Autocast would cache casts of the weights that have no gradient.
    caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.inference_mode(False), torch.no_grad():
            for owner, name, buffer in buffers:
                setattr(owner, name, buffer.clone())
            yield lambda: all(torch.equal(getattr(m, name), old) for m, name, old in buffers)
    finally:
        torch.set_autocast_cache_enabled(caching)
        for owner, name, buffer in buffers:
            setattr(owner, name, buffer)
