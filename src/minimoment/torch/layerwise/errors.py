"""What `layerwise` refuses, and what keeps half a step out of a checkpoint."""

from typing import Any

import torch
from torch import nn

from minimoment.core.errors import InputError
from minimoment.torch.callers.trainers import calling_trainer


def layerwise_error(cause: str, fix: str) -> InputError:
    return InputError(f"layerwise cannot honour {cause}. {fix}, or use the ordinary step.")


def offload_error(cause: str, fix: str) -> InputError:
    return InputError(f"offload cannot honour {cause}. {fix}, or train without offload.")


def gradient_access_error(name: str, action: str) -> InputError:
    trainer = calling_trainer()
    if trainer and "clip_grad_norm_" not in vars(trainer.accelerator):  # `register()` replaces it.
        return layerwise_error(
            "the Trainer's own clipping and norm, which read the gradients",
            "Call minimoment.register() before train(), so that the optimizer takes them over",
        )
    return layerwise_error(
        f"code that reads or edits gradients ({action} on that of {name}), because they exist only "
        "inside optimizer.step()",
        "Clip with the optimizer's max_grad_norm, log optimizer.grad_norm, keep to one optimizer",
    )


def second_optimizer_error(name: str) -> InputError:
    return layerwise_error(
        f"a second optimizer: {name} requires a gradient, and is not in this one",
        "Put it into a parameter group of this optimizer, or freeze it",
    )


def block_saving(
    model: nn.Module, optimizer: torch.optim.Optimizer, failure: BaseException
) -> None:
    """After a step that failed halfway, refuse to save or step until a checkpoint is loaded.

    The hooks outlive the handle, because a trainer may remove that and then save.
    """
    message = (
        f"A layerwise step failed after it had updated some blocks ({type(failure).__name__}), so "
        "the model and the optimizer hold half a step. Load the last checkpoint into both."
    )

    def refuse(*_: Any) -> None:
        raise RuntimeError(message)

    def until_loaded(owner: Any, *refusals: Any) -> None:
        def lift(*_: Any) -> None:
            for refusal in refusals:
                refusal.remove()

        owner.register_load_state_dict_post_hook(lift)

    until_loaded(
        optimizer,
        optimizer.register_state_dict_pre_hook(refuse),
        optimizer.register_step_pre_hook(refuse),
    )
    # A wrapper's inner model may be saved or loaded by itself.
    for module in model.modules():
        if any(True for _ in module.parameters(recurse=False)):
            until_loaded(module, module.register_state_dict_pre_hook(refuse))
