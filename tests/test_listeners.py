"""The wrapper that all listeners of one function share."""

import gc
from contextlib import contextmanager

from minimoment.core.listeners import patch_call


class Listener:
    calls = 0

    @contextmanager
    def around(self, *_):
        self.calls += 1
        yield


def test_a_listener_that_is_collected_meanwhile_does_not_take_the_patch_away():
    """The collector runs at some allocation or other. Each round moves it on by one."""
    thresholds = gc.get_threshold()
    for allocations in range(1, 40):
        owner = type("Owner", (), {"work": lambda: None})
        gc.collect(0)
        gc.disable()
        try:
            old, new = Listener(), Listener()
            old.cycle = old
            patch_call(owner, "work", old.around)
            del old
            gc.set_threshold(gc.get_count()[0] + allocations)
            gc.enable()
            patch_call(owner, "work", new.around)
        finally:
            gc.enable()
            gc.set_threshold(*thresholds)
        owner.work()
        assert new.calls == 1, allocations
