"""`offload=true` in training frameworks, which expect the whole model to be on the GPU.

`minimoment.torch.layerwise` does the offloading. This package keeps a framework from putting the
model on the GPU whole, and from holding it twice in host memory:

    early.py       the models that a script loads or moves before it has a Trainer
    trainer.py     places the models of Hugging Face's Trainer
    sharding.py    turns on FSDP2's CPU offload, if that Trainer has several ranks
    references.py  DPO's and GRPO's reference model on several ranks
    saving.py      the Trainer's checkpoints, written without a copy of the model
    resuming.py    and read without one
    layouts.py     how transformers stores weights, such as experts, that a model fuses
    lightning.py   all of this for Lightning

`register()` needs `early.py` and `references.py`, so those two import torch only when they run.
"""
