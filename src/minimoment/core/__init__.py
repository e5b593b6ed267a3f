"""The definitions that everything else builds on, in plain Python with no framework.

AdamW keeps a second moment v for every element. Most optimizers here share one v among many
elements. Three words describe how, and each is defined with an example in its own file. Read these
first, in this order:

    roles.py    A *role* says what a parameter is for, such as "a query with 8 heads".
    blocks.py   A *block* is a set of elements that share one v, such as one of those heads.
    shards.py   A *shard* is the part of a parameter that one rank holds.

These find the roles in a model. `torch/roles/` and `paddle/roles.py` add what differs by framework.

    role_reader.py   the order of the work; start here
    names.py         what the name of a layer says about it
    attention.py     the heads of attention layers
    experts.py       the stacked weights of a mixture of experts

The rest stand alone:

    algorithms.py        the table of optimizers and their names
    hidden_matrices.py   which parameters Muon updates
    dtypes.py            dtypes as strings
    integers.py          division that rounds up
    errors.py            `InputError`, and shared parts of messages
    extras.py            the error for a missing optional dependency
    listeners.py         wraps a function that offers no hook, such as `backward()`
    introspection.py     every use of the call stack or the garbage collector's objects
"""
