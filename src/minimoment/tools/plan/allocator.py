"""A model of torch's CUDA caching allocator, with which `overhead` estimates fragmentation.

The allocator reserves segments from the GPU and splits them into blocks, so it holds more than the
live tensors. The rules and sizes are those of `c10/cuda/CUDACachingAllocator.cpp` with its default
options, on one stream. Replaying a trace through them is the method of xMem (arXiv 2510.21048).
"""

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain

from minimoment.core.integers import ceil_div
from minimoment.tools.plan.timeline import HistoryEntry, MemoryTimeline

_MIB = 2**20
#: Every request is rounded up to a multiple of this size.
_MIN_BLOCK = 512
#: A request of up to this size is served from the small pool, and any other from the large pool.
_MAX_SMALL_REQUEST = _MIB
#: The size of a new segment in each pool. With expandable segments, it is the size of a page.
_SMALL_SEGMENT = 2 * _MIB
_LARGE_SEGMENT = 20 * _MIB
#: A request of at least this size gets a new segment of its own size, rounded up to 2 MiB.
_MIN_DEDICATED_REQUEST = 10 * _MIB

# A search replays millions of these, so they are plain tuples.
#: (number, size): allocates the block with this number, or frees it if the size is negative.
Request = tuple[int, int]
#: (size, address), which is the order in which free blocks are tried.
_Block = tuple[int, int]


def peak_reserved(requests: Iterable[Request], capacity: int, *, expandable: bool) -> int:
    """The most bytes that the allocator reserves. Above `capacity`, the run is out of memory."""
    allocator = _ExpandableAllocator(capacity) if expandable else _Allocator(capacity)
    live: dict[int, _Block] = {}
    for number, size in requests:
        is_large = not -_MAX_SMALL_REQUEST <= size <= _MAX_SMALL_REQUEST
        pool = allocator.large_pool if is_large else allocator.small_pool
        if size < 0:
            allocator.free(pool, live.pop(number))
        else:
            live[number] = allocator.allocate(pool, size + -size % _MIN_BLOCK)
    return allocator.peak_reserved


def requests_of_two_steps(timeline: MemoryTimeline) -> Iterator[Request]:
    """The requests of a run's first two steps, in the order of a real run.

    The optimizer's state is allocated in the first step, in the blocks that the passes left cached.
    """
    history = timeline.history
    # The cache is emptied between loading and training, so only what stays loaded is replayed.
    loaded: dict[str, int] = Counter()
    for category, size, _ in history["load"]:
        loaded[category] += size
    resident = [(category, size, None) for category, size in loaded.items() if size]
    first_step = chain(history["passes"], history["state"], history["step"])
    second_step = chain(history["passes"], history["step"])
    return _to_requests(chain(resident, first_step, second_step))


def _to_requests(entries: Iterable[HistoryEntry]) -> Iterator[Request]:
    """Number the blocks, and match each release with the block that it names, or with new ones."""
    live_by_category: dict[str, dict[int, int]] = defaultdict(dict)
    numbers_by_id: dict[Hashable, list[int]] = defaultdict(list)
    for number, (category, size, block_id) in enumerate(entries):
        live = live_by_category[category]
        if size > 0:
            live[number] = size
            numbers_by_id[block_id].append(number)
            yield number, size
            continue
        to_free = -size
        numbers = numbers_by_id[block_id] if block_id else None
        if numbers and live.get(named := numbers.pop()) == to_free:
            del live[named]
            yield named, size
            continue
        for freed_number in _blocks_covering(live, to_free):
            block_size = live.pop(freed_number)
            to_free -= block_size
            yield freed_number, -block_size
        if to_free < 0:  # An engine freed a part of what it had counted as one block.
            live[number] = -to_free
            yield number, -to_free


def _blocks_covering(live: dict[int, int], size: int) -> list[int]:
    """The newest block of exactly this size, or else the newest blocks that add up to at least it.

    `live` has the size of each block by its number, the oldest first.
    """
    for number in reversed(live):
        if live[number] == size:
            return [number]
    chosen, too_large = [], []
    for number in reversed(live):
        if live[number] <= size:
            chosen.append(number)
            size -= live[number]
        else:
            too_large.append(number)
    return chosen + too_large[:1] if size > 0 else chosen


def _round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


class _Pool:
    """The free blocks of some segments. A request takes the best fit, and neighbours merge.

    Args:
        min_remainder: A block is split only if at least this many bytes would be left over.
    """

    def __init__(self, segment_size: int, *, min_remainder: int) -> None:
        self.segment_size = segment_size
        self._min_remainder = min_remainder
        #: The size of each segment, by its address.
        self._segments: dict[int, int] = {}
        self._next_address = 0
        #: The free blocks, indexed in three ways. The first is sorted.
        self._by_size: list[_Block] = []
        self._size_by_start: dict[int, int] = {}
        self._start_by_end: dict[int, int] = {}

    def take(self, size: int) -> _Block | None:
        """A block of at least this size, or None if no free block is large enough."""
        index = bisect_left(self._by_size, (size, 0))
        if index == len(self._by_size):
            return None
        free_size, address = block = self._by_size.pop(index)
        del self._size_by_start[address]
        if free_size - size < self._min_remainder:
            del self._start_by_end[address + free_size]
            return block
        insort(self._by_size, (free_size - size, address + size))
        self._size_by_start[address + size] = free_size - size
        self._start_by_end[address + free_size] = address + size
        return size, address

    def put_back(self, block: _Block) -> None:
        size, address = block
        if address + size in self._size_by_start:
            size += self._remove(address + size)
        if address in self._start_by_end:
            address = self._start_by_end[address]
            size += self._remove(address)
        insort(self._by_size, (size, address))
        self._size_by_start[address] = size
        self._start_by_end[address + size] = address

    def _remove(self, address: int) -> int:
        """Remove the free block at this address, and return its size."""
        size = self._size_by_start.pop(address)
        del self._start_by_end[address + size]
        del self._by_size[bisect_left(self._by_size, (size, address))]
        return size

    def add_segment(self, size: int) -> None:
        self._segments[self._next_address] = size
        self.put_back((size, self._next_address))
        self._next_address += size + 1  # A gap, since blocks of two segments never merge.

    def release_idle_segments(self) -> int:
        """Release the segments that have no live block, and return their bytes."""
        released = 0
        for address, size in list(self._size_by_start.items()):
            if self._segments.get(address) == size:
                self._remove(address)
                released += self._segments.pop(address)
        return released


class _Allocator:
    """The default allocator. It keeps every segment until one more would exceed `capacity`.

    Then it releases the idle segments. If that is not enough it goes on, as if the GPU were larger.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.reserved = 0
        self.peak_reserved = 0
        self.small_pool = _Pool(_SMALL_SEGMENT, min_remainder=_MIN_BLOCK)
        self.large_pool = _Pool(_LARGE_SEGMENT, min_remainder=_MAX_SMALL_REQUEST + 1)

    def allocate(self, pool: _Pool, size: int) -> _Block:
        block = pool.take(size)
        while block is None:
            dedicated = size >= _MIN_DEDICATED_REQUEST
            self._reserve(pool, _round_up(size, 2 * _MIB) if dedicated else pool.segment_size)
            block = pool.take(size)
        return block

    def _reserve(self, pool: _Pool, segment_size: int) -> None:
        if self.reserved + segment_size > max(self.capacity, self.peak_reserved):
            self.reserved -= self.small_pool.release_idle_segments()
            self.reserved -= self.large_pool.release_idle_segments()
        pool.add_segment(segment_size)
        self.reserved += segment_size
        self.peak_reserved = max(self.peak_reserved, self.reserved)

    def free(self, pool: _Pool, block: _Block) -> None:
        pool.put_back(block)


class _ExpandableAllocator(_Allocator):
    """With `expandable_segments`, each pool is one segment, and any idle page can be released.

    `reserved` counts the pages that have a live block.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self.large_pool = _Pool(_LARGE_SEGMENT, min_remainder=_MIN_BLOCK)
        #: How many live blocks begin or end in each page, by the page's size and number.
        self._blocks_in_page: Counter[tuple[int, int]] = Counter()
        #: How far each pool has grown. It stays mapped so far while the GPU is not full.
        self._mapped = {self.small_pool: 0, self.large_pool: 0}
        for pool in self._mapped:
            pool.add_segment(2**60)

    def allocate(self, pool: _Pool, size: int) -> _Block:
        block = pool.take(size)
        assert block is not None
        self._count_pages(pool.segment_size, block, sign=1)
        end = _round_up(sum(block), pool.segment_size)
        self._mapped[pool] = max(self._mapped[pool], end)
        mapped = min(sum(self._mapped.values()), self.capacity)
        self.peak_reserved = max(self.peak_reserved, self.reserved, mapped)
        return block

    def free(self, pool: _Pool, block: _Block) -> None:
        super().free(pool, block)
        self._count_pages(pool.segment_size, block, sign=-1)

    def _count_pages(self, page_size: int, block: _Block, *, sign: int) -> None:
        """Add a block's pages to `reserved`, or subtract them. Its end pages may be shared."""
        size, address = block
        first, last = address // page_size, (address + size - 1) // page_size
        self.reserved += sign * page_size * max(last - first - 1, 0)
        for page in {first, last}:
            before = self._blocks_in_page[page_size, page]
            after = self._blocks_in_page[page_size, page] = before + sign
            if before == 0 or after == 0:
                self.reserved += sign * page_size
