"""What torch's caching allocator takes from a GPU, to serve the blocks in a ledger's history.

The rules and sizes are those of `c10/cuda/CUDACachingAllocator.cpp` with its default options, on
one stream. Replaying a trace through them is the method of xMem (arXiv 2510.21048).
"""

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain

from minimoment.tools.plan.ledger import Entry, Ledger

_MIB = 2**20
#: A request is rounded up to the first. Up to the second it is served from a pool of its own.
_GRAIN, _SMALL = 512, _MIB
#: A new segment for a small request, and for one below the third size. They are also the pages of
#: expandable segments.
_SMALL_SEGMENT, _LARGE_SEGMENT, _OWN_SEGMENT = 2 * _MIB, 20 * _MIB, 10 * _MIB

#: The number of a block and its size, which is negative when it is freed.
Request = tuple[int, int]


def _round_up(size: int, grain: int) -> int:
    return -(-size // grain) * grain


class _Pool:
    """Free blocks by size. A request takes the smallest that holds it, and neighbours merge."""

    def __init__(self, page: int, least_left: int) -> None:
        self.page, self._least_left = page, least_left
        #: The size of each segment, by its address.
        self._segments: dict[int, int] = {}
        self._top = 0
        self._by_size: list[tuple[int, int]] = []
        self._size_at: dict[int, int] = {}
        self._ending_at: dict[int, int] = {}

    def take(self, size: int) -> tuple[int, int] | None:
        """The address and size of a block, which is not split for too little."""
        at = bisect_left(self._by_size, (size, 0))
        if at == len(self._by_size):
            return None
        whole, address = self._by_size[at]
        self._remove(address)
        if whole - size < self._least_left:
            return address, whole
        self.give(address + size, whole - size)
        return address, size

    def give(self, address: int, size: int) -> None:
        if address + size in self._size_at:
            size += self._remove(address + size)
        if address in self._ending_at:
            address = self._ending_at[address]
            size += self._remove(address)
        insort(self._by_size, (size, address))
        self._size_at[address], self._ending_at[address + size] = size, address

    def _remove(self, address: int) -> int:
        size = self._size_at.pop(address)
        del self._ending_at[address + size]
        del self._by_size[bisect_left(self._by_size, (size, address))]
        return size

    def add_segment(self, size: int) -> None:
        self._segments[self._top] = size
        self.give(self._top, size)
        self._top += size + 1  # A gap, since blocks of two segments never merge.

    def release(self) -> int:
        """Give up the segments in which nothing lives, and say how many bytes they had."""
        idle = [at for at, size in self._size_at.items() if self._segments.get(at) == size]
        for address in idle:
            self._remove(address)
        return sum(map(self._segments.pop, idle))


class _Allocator:
    """Keeps all that it has taken, until one more segment would go past `capacity`.

    Then it gives idle segments back. If that is not enough it goes on, as if the GPU were larger.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.held = self.most = 0
        self.pools = _Pool(_SMALL_SEGMENT, _GRAIN), _Pool(_LARGE_SEGMENT, _SMALL + 1)

    def take(self, pool: _Pool, size: int) -> tuple[int, int]:
        while not (block := pool.take(size)):
            segment = pool.page if size < _OWN_SEGMENT else _round_up(size, 2 * _MIB)
            if self.held + segment > max(self.capacity, self.most):
                self.held -= sum(each.release() for each in self.pools)
            pool.add_segment(segment)
            self.held += segment
            self.most = max(self.most, self.held)
        return block

    def give(self, pool: _Pool, address: int, size: int) -> None:
        pool.give(address, size)


class _ExpandableAllocator(_Allocator):
    """Each pool is one segment, of which any page without a live block can be given back."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self.pools = _Pool(_SMALL_SEGMENT, _GRAIN), _Pool(_LARGE_SEGMENT, _GRAIN)
        #: The live blocks that begin or end in each page.
        self._sharing: Counter[tuple[int, int]] = Counter()
        self._mapped = dict.fromkeys(self.pools, 0)
        for pool in self.pools:
            pool.add_segment(2**60)

    def take(self, pool: _Pool, size: int) -> tuple[int, int]:
        block = pool.take(size)
        assert block is not None
        self._count(pool.page, *block, 1)
        self._mapped[pool] = max(self._mapped[pool], _round_up(sum(block), pool.page))
        self.most = max(self.most, self.held, min(sum(self._mapped.values()), self.capacity))
        return block

    def give(self, pool: _Pool, address: int, size: int) -> None:
        pool.give(address, size)
        self._count(pool.page, address, size, -1)

    def _count(self, page: int, address: int, size: int, sign: int) -> None:
        first, last = address // page, (address + size - 1) // page
        self.held += sign * page * max(last - first - 1, 0)
        for number in {first, last}:
            before = self._sharing[page, number]
            self._sharing[page, number] = before + sign
            self.held += page * (bool(before + sign) - bool(before))


def most_reserved(requests: Iterable[Request], capacity: int, *, expandable: bool) -> int:
    """The most that the allocator holds. It is past `capacity` if the run would fail in that."""
    allocator = (_ExpandableAllocator if expandable else _Allocator)(capacity)
    live: dict[int, tuple[_Pool, int, int]] = {}
    for number, size in requests:
        if size < 0:
            allocator.give(*live.pop(number))
        else:
            pool = allocator.pools[size > _SMALL]
            live[number] = pool, *allocator.take(pool, _round_up(size, _GRAIN))
    return allocator.most


def first_steps(ledger: Ledger) -> Iterator[Request]:
    """The requests of two steps. The state is made in the first, in what its passes left cached."""
    history = ledger.history
    loaded: dict[str, int] = Counter()
    for line, size, _ in history["load"]:
        loaded[line] += size
    # What loading leaves cached is given back before training: only what stays is replayed.
    stay = [(line, size, None) for line, size in loaded.items() if size]
    step, passes = history["step"], history["passes"]
    return _requests(chain(stay, passes, history["state"], step, passes, step))


def _requests(entries: Iterable[Entry]) -> Iterator[Request]:
    """Find the blocks that each release means: the one that it names, or else the newest."""
    lines: dict[str, dict[int, int]] = defaultdict(dict)
    named: dict[Hashable, list[int]] = defaultdict(list)
    for number, (line, size, name) in enumerate(entries):
        live = lines[line]
        if size > 0:
            live[number] = size
            named[name].append(number)
            yield number, size
            continue
        meant = named[name].pop() if name and named[name] else -1
        freed = [meant] if live.get(meant) == -size else _adding_up(live, -size)
        for each in freed:
            size += live[each]
            yield each, -live.pop(each)
        if size > 0:  # An engine freed a part of what it had counted as one block.
            live[number] = size
            yield number, size


def _adding_up(live: dict[int, int], size: int) -> list[int]:
    """A block of this size, or else blocks that come to it, or else to more."""
    if (exact := next((n for n in reversed(live) if live[n] == size), None)) is not None:
        return [exact]
    chosen, larger = [], []
    for number in reversed(live):
        if live[number] <= size:
            chosen.append(number)
            size -= live[number]
        else:
            larger.append(number)
    return chosen + larger[: size > 0]
