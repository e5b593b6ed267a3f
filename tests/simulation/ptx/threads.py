"""The registers and the control flow of threads that run in lockstep.

Each value is a `[programs, threads]` array, with length 1 along an axis on which it does not vary.
"""

import numpy as np

from tests.simulation.ptx.arithmetic import unsigned

WARP = 32
_ALL = np.ones((1, 1), bool)


class Threads:
    """The same threads of several programs. Of those that have parted, the hindmost run first.

    Attributes:
        active: Those that run the present instruction, and pass its guard.
    """

    def __init__(self, source, programs, threads, arguments, memories):
        self.shape, self.memories = (len(programs), len(threads)), memories
        self.arguments = dict(zip(source.parameters, arguments, strict=True))
        self._dtypes = source.registers
        self.registers = {
            "%ctaid.x": programs.astype(np.uint32)[:, None],
            "%tid.x": threads.astype(np.uint32)[None, :],
            "%laneid": threads.astype(np.uint32)[None, :] % WARP,
        }
        self.active = self._running = _ALL
        self._next, self._waiting, self._guarded = 0, {}, False

    def get(self, name):
        """A register's bits. One that was never written has all of them set."""
        if name not in self.registers:
            self.registers[name] = ~np.zeros((1, 1), self._dtypes[name])
        return self.registers[name]

    def set(self, name, value):
        """A narrower value is extended: by its sign if it is a signed integer (9.4.1)."""
        dtype = self._dtypes[name]
        if value.itemsize == dtype.itemsize:
            value = value.view(dtype)
        else:
            value = (value if value.dtype.kind == "i" else unsigned(value)).astype(dtype)
        if self._guarded or self._waiting:
            value = np.where(self.active, value, self.get(name))
        self.registers[name] = value

    def branch(self, target):
        """The active threads go to this instruction, or end if it is None."""
        for place, threads in ((target, self.active), (self._next, self._running & ~self.active)):
            if place is not None and threads.any():
                self._waiting[place] = threads | self._waiting.get(place, False)
        self._next, self._running = min(self._waiting, default=None), ~_ALL

    def run(self, instructions):
        """A generator that pauses at each barrier."""
        while self._next is not None:
            if self._next in self._waiting:
                running = self._running | self._waiting.pop(self._next)
                self._running = _ALL if running.all() else running
            guard, execute, text = instructions[self._next]
            self._next += 1
            self.active, self._guarded = self._running, False
            if guard and not (passing := guard(self)).all():
                self.active, self._guarded = self._running & passing, True
                if not self.active.any():
                    continue
            if execute is None:
                yield
                continue
            try:
                execute(self)
            except RuntimeError as error:
                raise type(error)(f"{error}, at `{text}`") from None

    def of_active(self, values):
        """A flat array of the active threads' values, and a function that does the reverse."""
        if self.active is _ALL:
            return values.ravel(), lambda flat: flat.reshape(values.shape)
        spread, active = np.broadcast_arrays(values, self.active)

        def restore(flat):
            whole = np.zeros(active.shape, flat.dtype)
            whole[active] = flat
            return whole

        return spread[active], restore
