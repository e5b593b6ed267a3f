"""A driver for Triton's own runtime, whose GPU is the interpreter."""

from pathlib import Path

from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from tests.simulation.ptx.kernel import Kernel


class Driver:
    """Give it to `triton.runtime.driver.set_active`.

    Args:
        arch: The compute capability, such as 90.
        submit: Called with a launch's stream, and with a function of a `GlobalMemory` that runs it.

    Attributes:
        edit: Changes the PTX of each kernel that is loaded from now on. It plants faults.
        warp_order: See `Kernel.launch`.
    """

    def __init__(self, arch, submit):
        self.arch, self._submit = arch, submit
        self.utils, self.edit, self.warp_order = self, lambda ptx: ptx, 0

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return 0

    def get_device_properties(self, device):
        return {"max_shared_mem": 48 << 10}

    def load_binary(self, name, binary, shared_bytes, device):
        """A module, a function, its registers, how many of them spill, and the most threads."""
        return name, name, 0, 0, 1024

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        ptx = Path(get_cache_manager(metadata.hash).get_file(f"{metadata.name}.ptx")).read_text()
        kernel = Kernel(self.edit(ptx), 32 * metadata.num_warps, metadata.shared)

        def launch(x, y, z, stream, function, packed, about, on_enter, on_exit, *arguments):
            assert y == z == 1, "only one dimension of programs is simulated"
            self._submit(
                stream, lambda memory: kernel.launch(x, arguments, memory, self.warp_order)
            )

        return launch
