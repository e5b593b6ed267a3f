"""Muon for torch: the shared kernels run before and after a Newton-Schulz iteration.

`step/update.py` sees one ordinary kernel, `kernel.MuonKernel`. Read in this order:

    kernel.py           a step: advance the momentum, orthogonalise, update the weights
    newton_schulz.py    the orthogonalisation of a batch of whole matrices
    matrices.py         the work-table entries of one matrix
    schedule.py         which rank orthogonalises which matrices, in which round
    exchange.py         sending shards to that rank, and the result back
    kernel_cache.py     building all of this for an optimizer's tensors
"""
