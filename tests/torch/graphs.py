"""A CUDA graph, or where there is no GPU, a stand-in that records work and runs it later."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from minimoment.torch.device_ops import TorchOps


class RecordedGraph(TorchDispatchMode):
    """Has the rules of a capture: nothing runs, nothing is read back, and addresses are fixed.

    It keeps the tensors that torch's operations use, as a graph's memory pool would, and none that
    only a kernel's launch does.
    """

    def __init__(self):
        super().__init__()
        self.work = []

    def replay(self):
        with torch.no_grad():
            for each in self.work:
                each()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default, "the host waits"
        run = partial(operation, *arguments, **(options or {}))
        if operation._schema.is_mutable:
            self.work.append(run)
            return arguments[0] if operation._schema.returns else None
        result = run()
        aliases = any(each.alias_info for each in operation._schema.returns)
        if isinstance(result, torch.Tensor) and not aliases:
            self.work.append(lambda: result.copy_(run()))
            result.fill_(-1)
        return result


@contextmanager
def captured(device):
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            yield graph
        return
    if device == "sim":
        pytest.skip("the simulated GPU has no graphs")
    from minimoment.kernels.gpu import compiler

    graph, launch = RecordedGraph(), compiler._interpret
    with pytest.MonkeyPatch.context() as patch, graph:
        patch.setattr(TorchOps, "is_capturing", staticmethod(lambda: True))
        patch.setattr(compiler, "_interpret", lambda *x: graph.work.append(partial(launch, *x)))
        yield graph
