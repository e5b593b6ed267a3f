"""Makes training frameworks accept minimoment's optimizers by name, as in `--optim adamw_mini`.

Those frameworks have no registry of optimizers, so `minimoment.register()` patches them.
`use_optimizer` does the same job for one Hugging Face Trainer without patching.

Read the patching first:

    registration.py   which module is patched by which function, and when
    patching.py       the helpers that every patch uses
    transformers.py   the patches for Hugging Face's Trainer, on which most frameworks build
    trainer.py        `use_optimizer`, and the building and checking that it shares with those
    clipping.py       hands a trainer's clip to our step
    identify.py       which optimizer is inside a framework's wrappers

`minimoment run` adds these:

    running.py        starts the user's program
    children.py       registers in the processes that the program starts
    request.py        the options that override the program's own
    first_step.py     checks before the first step that those options took effect

`layerwise=true` and `step_in_backward=true` are the two *modes* that keep no gradients:

    modes.py                    what both have in common
    layerwise.py, backward.py   what each does in every framework
    trainer_modes.py            both in Hugging Face's Trainer
    lightning.py                both in Lightning
    paddle_backward.py          `step_in_backward` in Paddle's Trainers
    offload/                    `offload=true`, which is `layerwise` with the model on the host

deepspeed_config.py checks a DeepSpeed config. Each of the other files patches the framework that it
is named after.
"""

from minimoment.trainers.trainer import use_optimizer

__all__ = ["use_optimizer"]
