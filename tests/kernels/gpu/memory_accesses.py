"""Watch the interpreter's loads and stores for what only a GPU would punish."""

from collections import defaultdict

import numpy as np

from minimoment.torch.device_ops import TorchOps


class Watcher:
    """Fails on an access outside every array, and on a race between programs of one launch.

    Attributes:
        launches: For each launch, its variant and the addresses that it loaded and stored.
    """

    def __init__(self, monkeypatch):
        from triton.runtime.interpreter import interpreter_builder as builder

        from minimoment.kernels.gpu import compiler

        self.launches, self._arrays = [], {}
        interpret = compiler._interpret

        def address(tensor):
            self._arrays[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.data_ptr()

        def watched(original, kind, mask_at):
            def access(pointers, *rest, **options):
                size = pointers.get_element_ty().primitive_bitwidth // 8
                addresses = pointers.data[rest[mask_at].data].astype(np.int64)
                self._check_bounds(addresses, size)
                self._seen[kind][builder.grid_idx[0]].append(addresses)
                return original(pointers, *rest, **options)

            return access

        def launch(variant, programs, arguments):
            self._seen = {"load": defaultdict(list), "store": defaultdict(list)}
            spans = sorted((at, at + own.nbytes()) for at, own in self._arrays.items())
            self._extents = np.array(spans).T
            interpret(variant, programs, arguments)
            self._check_races(variant)
            loads, stores = (_joined(seen.values()) for seen in self._seen.values())
            self.launches.append((variant, loads, stores))

        monkeypatch.setattr(TorchOps, "address", staticmethod(address))
        monkeypatch.setattr(compiler, "_interpret", launch)
        for kind, mask_at in (("load", 0), ("store", 1)):
            name = f"create_masked_{kind}"
            monkeypatch.setattr(builder, name, watched(getattr(builder, name), kind, mask_at))

    def _check_bounds(self, addresses, size):
        starts, stops = self._extents
        assert not (addresses % size).any(), "a misaligned access"
        array = np.searchsorted(starts, addresses, side="right") - 1
        assert ((array >= 0) & (addresses + size <= stops[array])).all(), "out of bounds"

    def _check_races(self, variant):
        loads, stores = self._seen["load"], self._seen["store"]
        written = _joined([np.unique(_joined([own]))] for own in stores.values())
        assert len(written) == len(np.unique(written)), f"two programs of {variant} write a value"
        for program, own in loads.items():
            foreign = np.setdiff1d(_joined([own]), _joined([stores.get(program, [])]))
            assert not np.isin(foreign, written).any(), f"{variant} reads what it may be writing"


def _joined(lists):
    return np.concatenate([np.zeros(0, np.int64), *(array for own in lists for array in own)])
