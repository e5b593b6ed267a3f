"""Launch a kernel."""

import numpy as np

from tests.simulation.ptx.instructions import instruction
from tests.simulation.ptx.memory import SharedMemory
from tests.simulation.ptx.parser import parse
from tests.simulation.ptx.threads import WARP, Threads

#: So many programs run in lockstep. More would spill the registers from the host's cache.
_BATCH = 128


class Kernel:
    """A kernel whose programs each have so many threads and bytes of shared memory."""

    def __init__(self, ptx, threads, shared_bytes=0):
        self._source, self._threads, self._shared_bytes = parse(ptx), threads, shared_bytes
        self._instructions = [instruction(each, self._source) for each in self._source.statements]

    def launch(self, programs, arguments, memory, warp_order=0):
        """Parameters that are given no argument, such as Triton's scratch buffers, are null.

        Args:
            warp_order: With 0, all warps run in lockstep. With 1 or -1, each runs up to its next
                barrier before the next or the previous one starts, so a missing barrier shows.
        """
        arguments = [*arguments, *[0] * (len(self._source.parameters) - len(arguments))]
        threads = np.arange(self._threads)
        warps = threads.reshape(-1, WARP)[::warp_order] if warp_order else [threads]
        for first in range(0, programs, _BATCH):
            batch = np.arange(first, min(first + _BATCH, programs))
            memories = {"global": memory, "shared": SharedMemory(len(batch), self._shared_bytes)}
            running = [
                Threads(self._source, batch, each, arguments, memories).run(self._instructions)
                for each in warps
            ]
            with np.errstate(all="ignore"):
                while running:
                    running = [each for each in running if next(each, "ended") is None]
