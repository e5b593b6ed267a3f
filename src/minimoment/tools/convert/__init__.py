"""`minimoment convert`: rewrite a Trainer's checkpoint so that torch's AdamW can resume from it.

Read the files in this order:

1. `folder.py` finds the optimizer's files in the checkpoint, and copies all the others.
2. `optimizer_files.py` translates one optimizer file, with `torch/checkpoints/exporting.py`.
3. `block_search.py` works out which elements shared each saved v.
4. `torch_files.py` reads and writes the files without loading them whole or running their code.
"""
