"""On a CPU, each new DeepSpeed install would spend minutes compiling what gloo already does."""

import os

# Importing DeepSpeed starts another Python, which must not do the same.
if "LOCAL_RANK" in os.environ and "INSIDE_A_RANK" not in os.environ:
    os.environ["INSIDE_A_RANK"] = "1"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
