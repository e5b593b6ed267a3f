"""The optimizer step that torch and Paddle share. Nothing here imports a framework.

A framework's `step()` gathers its tensors (`inputs.py`), gets the kernels for them
(`kernel_cache.py`), and calls `update.update_parameters`, which has the phases in order. Start
there. The other files serve it:

    parameters.py   what is known of each parameter, and which parts of them a tensor holds
    state.py        the keys of a tensor's state; creating and converting it
    options.py      checking the options, and a group's hyperparameters
    adapter.py      what a framework must provide
    signals.py      delaying Ctrl-C until the step is over
    skips.py        counting the steps with gradients that were not finite
    backward.py     `step_in_backward()`: the same update, called from autograd's hooks
    optimizer.py, description.py, recipes.py    the common base class; `describe()`; `--optim_args`
"""
