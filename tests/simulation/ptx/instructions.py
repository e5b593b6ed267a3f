"""Turn a statement into a function of the `Threads` that run it."""

import re

import numpy as np

from tests.simulation.ptx.arithmetic import TYPES, operation
from tests.simulation.ptx.memory import DeviceFaultError
from tests.simulation.ptx.parser import UnknownPtxError
from tests.simulation.ptx.threads import WARP

_SPECIAL = ("%ctaid.x", "%tid.x", "%laneid")
#: Hints for the caches, which change no value.
_HINTS = r"(?:\.L1::evict_(?:first|last))?(?:\.L2::cache_hint)?"
_ACCESS = rf"(ld|st)\.(global|shared)(?:::cta)?{_HINTS}(?:\.v[24])?\.([bsuf]\d+)"
_MATRICES = r"(ld|st)matrix\.sync\.aligned\.m8n8\.x[124](\.trans)?\.shared\.b16"


def instruction(statement, source):
    """Its guard, its function and its text. A barrier has no function."""
    guard = statement.guard and _reader(statement.guard, "pred", source)
    try:
        return guard, _function(statement.opcode, statement.operands, source), statement.text
    except UnknownPtxError as error:
        raise UnknownPtxError(f"The interpreter does not know {error}: {statement.text}") from None


def _function(opcode, operands, source):
    if opcode == "bar.sync" and operands == ["0"]:
        return None
    if opcode == "bar.warp.sync":  # The threads of a warp are always in lockstep here.
        return lambda threads: None
    if opcode in ("bra", "bra.uni", "ret"):
        target = source.labels[operands[0]] if operands else None
        return lambda threads: threads.branch(target)
    if re.fullmatch(r"ld\.param\.[bu]64", opcode):
        name = operands[1].base
        return lambda threads: threads.set(operands[0], _bits(threads.arguments[name], "b64"))
    if found := re.fullmatch(_ACCESS, opcode):
        return _access(*found.groups(), operands, source)
    if found := re.fullmatch(_MATRICES, opcode):
        return _matrices(*found.groups(), operands, source)
    if found := re.fullmatch(r"shfl\.sync\.(up|down|bfly|idx)\.b32", opcode):
        return _shuffle(found[1], operands, source)
    if re.fullmatch(r"mov\.b(32|64)", opcode) and list in map(type, operands):
        return _pack(opcode[4:], *operands, source)
    function, kinds = operation(opcode)
    target, *given = operands
    if len(given) != len(kinds) or target not in source.registers:
        raise UnknownPtxError("these operands")
    readers = [_reader(*pair, source) for pair in zip(given, kinds, strict=True)]
    return lambda threads: threads.set(target, function(*[read(threads) for read in readers]))


def _bits(number, kind):
    size = TYPES[kind].itemsize
    return np.full((1, 1), number % (1 << 8 * size), f"u{size}").view(TYPES[kind])


def _reader(word, kind, source):
    """A function that gives an operand as this type. A wider register is chopped (9.4.1)."""
    dtype = TYPES[kind]
    if word.startswith("!"):
        read = _reader(word[1:], kind, source)
        return lambda threads: ~read(threads)
    if word in source.registers or word in _SPECIAL:
        bits = dtype if kind == "pred" else f"u{dtype.itemsize}"
        return lambda threads: threads.get(word).astype(bits, copy=False).view(dtype)
    if found := re.fullmatch(r"global_smem(?:\+(\d+))?", word):
        value = _bits(int(found[1] or 0), kind)
    elif re.fullmatch(r"0f[0-9A-F]{8}|0d[0-9A-F]{16}", word):
        value = _bits(int(word[2:], 16), kind)
    elif re.fullmatch(r"\d+\.\d+", word):
        value = np.full((1, 1), float(word), dtype)
    elif re.fullmatch(r"-?(0|[1-9]\d*|0x[0-9a-fA-F]+)U?", word) and dtype.kind != "f":
        number = int(word.rstrip("U"), 0)
        value = np.full((1, 1), bool(number)) if kind == "pred" else _bits(number, kind)
    else:
        raise UnknownPtxError(f"the operand {word}")
    return lambda threads: value


def _listed(operand):
    return operand if isinstance(operand, list) else [operand]


def _joined(parts):
    """Each thread's parts, one after the other in memory, as one item of raw bytes."""
    stacked = np.stack(np.broadcast_arrays(*parts), -1)
    return stacked.view(f"V{stacked.itemsize * len(parts)}")[..., 0]


def _split(items, dtype):
    parts = np.ascontiguousarray(items)[..., None].view(dtype)
    return np.ascontiguousarray(np.moveaxis(parts, -1, 0))


def _address_reader(address, space, source):
    base = _reader(address.base, "u32" if space == "shared" else "u64", source)

    def read(threads):
        at = base(threads).astype(np.int64) + address.offset
        return threads.memories["shared"].addresses(at) if space == "shared" else at

    return read


def _access(direction, space, kind, operands, source):
    """ld and st (9.7.9.8, 9.7.9.11). A vector must be aligned to its whole size."""
    names, address = operands[:2] if direction == "ld" else operands[1::-1]
    names, addresses = _listed(names), _address_reader(address, space, source)
    readers = [_reader(name, kind, source) for name in names]

    def load(threads):
        flat, restore = threads.of_active(addresses(threads))
        items = threads.memories[space].load(flat, TYPES[kind].itemsize * len(names))
        for name, part in zip(names, _split(restore(items), TYPES[kind]), strict=True):
            threads.set(name, part)

    def store(threads):
        pair = np.broadcast_arrays(addresses(threads), _joined([read(threads) for read in readers]))
        threads.memories[space].store(*(threads.of_active(each)[0] for each in pair))

    return load if direction == "ld" else store


def _pack(kind, target, given, source):
    """mov between a register and its parts, the lowest first (9.7.9.4)."""
    part = f"b{int(kind[1:]) // len(target if isinstance(target, list) else given)}"
    if isinstance(given, list):
        readers = [_reader(name, part, source) for name in given]
        return lambda threads: threads.set(target, _joined([read(threads) for read in readers]))
    whole = _reader(given, kind, source)

    def unpack(threads):
        for name, value in zip(target, _split(whole(threads), TYPES[part]), strict=True):
            if name != "_":
                threads.set(name, value)

    return unpack


def _by_warp(threads, values):
    return np.broadcast_to(values, threads.shape).reshape(-1, WARP)


def _active_warps(threads):
    active = _by_warp(threads, threads.active)
    if (active.any(1) != active.all(1)).any():
        raise DeviceFaultError("Only a part of a warp runs an instruction that needs all of it")
    return active.all(1)


def _shuffle(mode, operands, source):
    """shfl.sync (9.7.9.6), for whole warps."""
    if operands[4] not in ("-1", "0xffffffff") or operands[0] not in source.registers:
        raise UnknownPtxError("a shuffle of part of a warp, or with a predicate as its result")
    readers = [_reader(word, "s32", source) for word in operands[1:4]]

    def shuffle(threads):
        _active_warps(threads)
        value, b, c = (read(threads) for read in readers)
        own = np.arange(threads.shape[1])[None, :]
        lane, b, segment = own % WARP, b & 31, c >> 8 & 31
        limit = lane & segment | c & 31 & ~segment
        indexed = lane & segment | b & ~segment
        other = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": indexed}[mode]
        other = np.where(other >= limit if mode == "up" else other <= limit, other, lane)
        spread = np.broadcast_to(value, threads.shape)
        threads.set(operands[0], np.take_along_axis(spread, own - lane + other, 1))

    return shuffle


def _matrices(direction, transposed, operands, source):
    """ldmatrix and stmatrix (9.7.14.5.15, 9.7.14.5.16), for matrices of 8 x 8 halves.

    Eight lanes give the addresses of each matrix's rows. Each lane has two halves of each matrix.
    """
    names, address = operands if direction == "ld" else operands[::-1]
    names, addresses = _listed(names), _address_reader(address, "shared", source)
    readers, count = [_reader(name, "b32", source) for name in names], len(names)

    def turned(halves):
        halves = halves.view(np.uint16).reshape(-1, count, 8, 8)
        return np.ascontiguousarray(halves.swapaxes(2, 3) if transposed else halves)

    def move(threads):
        warps, memory = _active_warps(threads), threads.memories["shared"]
        rows = _by_warp(threads, addresses(threads))[warps, : 8 * count].ravel()
        if direction == "st":
            words = np.stack([_by_warp(threads, read(threads))[warps] for read in readers], 1)
            memory.store(rows, turned(words).view("V16").ravel())
            return
        words = np.zeros((len(warps), count, WARP), np.uint32)
        words[warps] = turned(memory.load(rows, 16)).view(np.uint32).reshape(-1, count, WARP)
        for index, name in enumerate(names):
            threads.set(name, words[:, index].reshape(threads.shape))

    return move
