"""What the frameworks need in order to run on a CPU."""

import os

# Each new DeepSpeed install would spend minutes compiling what gloo already does.
# Importing DeepSpeed starts another Python, which must not do the same.
if "LOCAL_RANK" in os.environ and "INSIDE_A_RANK" not in os.environ:
    os.environ["INSIDE_A_RANK"] = "1"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

# The Trainer takes the simulated GPU, which then has this many bytes.
if "SIMULATED_GPU_BYTES" in os.environ:
    from tests.simulation import device

    device.install()
    device.counters.limit = int(os.environ["SIMULATED_GPU_BYTES"])
    os.environ["ACCELERATE_TORCH_DEVICE"] = device.DEVICE

# LLaMA-Factory's `pure_bf16` and axolotl's `bf16` are allowed only beside a GPU that has bf16.
if "AS_IF_BF16_GPU" in os.environ:
    import wrapt

    for checker in ("llamafactory.hparams.parser", "transformers.training_args"):
        wrapt.register_post_import_hook(
            lambda module: setattr(module, "is_torch_bf16_gpu_available", lambda: True), checker
        )
