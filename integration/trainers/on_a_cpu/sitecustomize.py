"""What the frameworks need in order to run on a CPU."""

import os

# Each new DeepSpeed install would spend minutes compiling what gloo already does.
# Importing DeepSpeed starts another Python, which must not do the same.
if "LOCAL_RANK" in os.environ and "INSIDE_A_RANK" not in os.environ:
    os.environ["INSIDE_A_RANK"] = "1"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

# LLaMA-Factory allows `pure_bf16` only beside a GPU that has bf16.
if "AS_IF_BF16_GPU" in os.environ:
    import wrapt

    wrapt.register_post_import_hook(
        lambda parser: setattr(parser, "is_torch_bf16_gpu_available", lambda: True),
        "llamafactory.hparams.parser",
    )
