"""torch's operations on the device. Each runs the CPU's kernel over the device's memory."""

import weakref
from contextlib import contextmanager
from functools import cache

import torch

from tests.simulation.device import memory, streams, timing
from tests.simulation.device.memory import block_of, counters, on_host, spoil, to_device

aten = torch.ops.aten
#: Their indices may be on the host.
_INDEXING = {aten.index, aten.index_put_, aten._index_put_impl_}
#: The host must see a value to know their result, or its shape.
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@contextmanager
def _work(stream=None):
    """Yields the stream, and the time of this piece of its work."""
    with (
        streams.lock,
        torch._C.DisableTorchFunction(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        memory.spoil_freed()
        stream = stream or streams.current_stream()
        yield stream, stream.tick()
    timing.sleep()


def launch(stream_id, kernel):
    """Run a function of the live allocations, as work on a stream."""
    with _work(streams.streams[stream_id]) as (stream, _):
        stream.catch_up()
        kernel([(address, block.storage.nbytes()) for address, block in [*memory.blocks.items()]])


@cache
def _written(operation):
    """The places and the names of the arguments that it writes."""
    arguments = enumerate(operation._schema.arguments)
    return {key for at, each in arguments if each.is_write for key in (at, each.name)}


@cache
def _not_for_numbers(operation):
    """The places of tensors for which torch may hand us a number, and will not take one back."""
    if torch._C._should_allow_numbers_as_tensors(operation.overloadpacket.__name__):
        return set()
    return {at for at, each in enumerate(operation._schema.arguments) if str(each.type) == "Tensor"}


def _mapped(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)([_mapped(function, each) for each in value])
    return value


def run(operation, *arguments, **options):
    if operation.is_view or operation.overloadpacket is aten.set_:
        return operation.redispatch(memory.ON_METADATA, *arguments, **options)
    with _work() as (stream, time):
        given, results, races = {}, [], []

        def unwrap(tensor, writes):
            if tensor.is_cpu:
                if writes or (tensor.dim() and operation.overloadpacket not in _INDEXING):
                    raise RuntimeError(
                        "Expected all tensors to be on the same device, but found at least two "
                        f"devices, {memory.NAME}:0 and cpu, in {operation}"
                    )
                return tensor
            host = on_host(tensor, block := block_of(tensor))
            races.append(block and block.use(stream, time, tensor, writes))
            given[id(host)] = tensor
            if writes:
                results.append(host)
            return host

        def on_cpu(key, value):
            if isinstance(value, torch.device):
                return torch.device("cpu")
            if isinstance(value, int | float) and key in _not_for_numbers(operation):
                return torch.tensor(value, dtype=type(value), device="cpu")
            return _mapped(lambda tensor: unwrap(tensor, key in _written(operation)), value)

        def wrap(host):
            if id(host) in given:
                return given[id(host)]
            tensor = to_device(host)
            if block := block_of(tensor):
                block.use(stream, time, tensor, writes=True)
            results.append(host)
            return tensor

        arguments = [on_cpu(*pair) for pair in enumerate(arguments)]
        options = {key: on_cpu(key, value) for key, value in options.items()}
        stream.catch_up()
        timing.add_operation(stream)
        result = operation(*arguments, **options)
        for host in results:
            if host.shape != given[id(host)].shape:  # an `out=` that the kernel has sized
                to_device(host, into=given[id(host)])
        result = _mapped(wrap, result)
        if any(races):
            counters.races.append(str(operation))
            for host in results:
                spoil(host)
        if _WAITING & set(operation.tags) and _needs_values(operation, arguments):
            stream.record_event().finish(str(operation))
        return result


def _needs_values(operation, arguments):
    if operation.overloadpacket is not aten.index:
        return True
    return any(index is not None and index.dtype == torch.bool for index in arguments[1])


def empty(operation):
    def allocate(*arguments, **options):
        with _work() as (stream, time):
            host = operation(*arguments, **{**options, "device": "cpu", "pin_memory": False})
            host.untyped_storage().fill_(0xFF)
            tensor = to_device(host)
            # The stream's earlier work may still use this memory, under another tensor's name.
            if block := block_of(tensor):
                block.use(stream, time, tensor, writes=True)
            return tensor

    return allocate


def histc(tensor, *arguments, **options):
    """A GPU also counts integers, as a mixture of experts has it do."""
    return run(aten.histc.default, tensor.double(), *arguments, **options).to(tensor.dtype)


def resize(tensor, size, memory_format=None):
    with _work() as (stream, _):
        stream.catch_up()
        old = on_host(tensor, block_of(tensor))
        new = old.clone().resize_(size, memory_format=memory_format)
        return tensor if new.shape == old.shape else to_device(new, into=tensor)


def _for_later(tensor):
    """A function that gives a host tensor's memory, or spoilt memory once that has been freed.

    torch keeps pinned memory for a copy that is under way. It does not keep any other.
    """
    if is_pinned(tensor):
        kept = tensor.detach()
        return lambda: kept
    storage, dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
    offset, shape, strides = tensor.storage_offset(), tensor.shape, tensor.stride()

    def find():
        found = torch.empty(shape, dtype=dtype, device="cpu")
        return spoil(found) if storage() is None else found.set_(storage(), offset, shape, strides)

    return find


def copy(target, source, non_blocking=False):
    if target.is_cpu == source.is_cpu:
        return run(aten.copy_.default, target, source)
    with _work() as (stream, time):
        here, there = (target, source) if target.is_cpu else (source, target)
        if (block := block_of(there)) is None:
            return target
        host = _for_later(here) if non_blocking else lambda: here
        device, races = on_host(there, block), block.use(stream, time, there, there is target)
        downloads = target.is_cpu

        def transfer():
            destination, values = (host(), device) if downloads else (device, host())
            spoil(destination) if races else destination.copy_(values)
            block.queued -= 1

        counters.races += ["copy"] if races else []
        counters.to_host += there.nbytes if downloads else 0
        counters.to_device += 0 if downloads else there.nbytes
        timing.add_copy(stream, "to_host" if downloads else "to_device", there.nbytes)
        block.queued += 1
        stream.defer(transfer)
        if not non_blocking:
            stream.record_event().finish("blocking copy")
        return target


def to_copy(tensor, *, non_blocking=False, **options):
    """As on CUDA, a copy to the host that does not block lands in pinned memory."""
    options = {"memory_format": torch.preserve_format, **options, "pin_memory": False}
    result = torch.empty_like(tensor, **options)
    if result.is_cpu and non_blocking:
        spoil(result).untyped_storage().pinned = True
    return result if result.is_meta else copy(result, tensor, non_blocking)


def pin_memory(tensor, device=None):
    pinned = tensor.clone()
    pinned.untyped_storage().pinned = True
    return pinned


def pin_in_place(tensor, device):
    """As `cudaHostRegister` does. Returns a function that undoes it."""
    if device.type != memory.NAME:
        return None
    storage = weakref.ref(tensor.untyped_storage())
    storage().pinned = True
    return lambda: storage() is not None and delattr(storage(), "pinned")


def is_pinned(tensor, device=None):
    return hasattr(tensor.untyped_storage(), "pinned")


def record_stream(tensor, stream):
    if block := block_of(tensor):
        block.recorded.add(stream.stream_id)
