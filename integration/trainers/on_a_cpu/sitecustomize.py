"""On a CPU, each new DeepSpeed install would spend minutes compiling what gloo already does."""

import os

if "LOCAL_RANK" in os.environ:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
