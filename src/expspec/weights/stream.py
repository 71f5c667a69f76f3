"""Reading tensors block by block into reused buffers, and spreading the work over threads."""

import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from expspec.weights.dtypes import decode, storage
from expspec.weights.header import BITS, TensorInfo, damage

BLOCK = 2**20
_READ = BLOCK // 4
"""The elements in one read. Blocks of two bf16 tensors then stay in a core's cache while they are compared."""
MAX_THREADS = 8

# Called with the elements done so far and the elements in all.
Progress = Callable[[int, int], None]
Task = TypeVar("Task")
Result = TypeVar("Result")

_buffers = threading.local()


def scratch(purpose: str, dtype: np.dtype | type, size: int) -> np.ndarray:
    """A reusable buffer for this thread. Allocating one per block would cost more than the computation."""
    nbytes = size * np.dtype(dtype).itemsize
    buffer = getattr(_buffers, purpose, None)
    if buffer is None or buffer.size < nbytes:
        buffer = np.empty(nbytes, np.uint8)
        setattr(_buffers, purpose, buffer)
    return buffer[:nbytes].view(dtype)


def blocks(tensor: TensorInfo, start: int, stop: int, purpose: str) -> Iterator[np.ndarray]:
    """The bits of elements `start` to `stop`. Each block is overwritten by the next."""
    buffer = scratch(purpose, storage(tensor.dtype), min(_READ, stop - start))
    with tensor.file.open("rb", buffering=0) as file:
        for begin in range(start, stop, _READ):
            yield _read(file.fileno(), tensor, begin, buffer[: stop - begin])


def read_values(tensor: TensorInfo, start: int = 0, stop: int | None = None) -> np.ndarray:
    """Read elements `start` to `stop` into a new flat array."""
    bits = np.empty((tensor.elements if stop is None else stop) - start, storage(tensor.dtype))
    with tensor.file.open("rb", buffering=0) as file:
        return decode(_read(file.fileno(), tensor, start, bits), tensor.dtype)


def read_stacked(tensors: Sequence[TensorInfo]) -> np.ndarray:
    """The bits of tensors of one file, size and dtype, one per row. Adjacent tensors are read in one call."""
    first, nbytes = tensors[0], tensors[0].nbytes
    bits = np.empty((len(tensors), first.elements), storage(first.dtype))
    starts = [row for row in range(1, len(tensors)) if tensors[row].offset != tensors[row - 1].offset + nbytes]
    with first.file.open("rb", buffering=0) as file:
        for start, stop in itertools.pairwise([0, *starts, len(tensors)]):
            _read(file.fileno(), tensors[start], 0, bits[start:stop].reshape(-1))
    return bits


def in_threads(
    work: Callable[[Task], Result], tasks: Sequence[Task], sizes: Sequence[int], progress: Progress | None = None
) -> list[Result]:
    """Run `work` on every task in a thread pool, and return the results in order. `sizes` are in elements."""
    total, done, results = sum(sizes), 0, []

    def quietly(task: Task) -> Result:
        with np.errstate(all="ignore"):
            return work(task)

    for result, size in zip(_mapped(quietly, tasks, total), sizes, strict=True):
        results.append(result)
        done += size
        if progress:
            progress(done, total)
    return results


def _mapped(work: Callable[[Task], Result], tasks: Sequence[Task], elements: int) -> Iterator[Result]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(MAX_THREADS, cores, elements // (4 * BLOCK))
    if threads <= 1:
        yield from map(work, tasks)
        return
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(threads)
    try:
        yield from pool.map(work, tasks)
    finally:
        pool.shutdown(cancel_futures=True)


def _read(descriptor: int, tensor: TensorInfo, start: int, out: np.ndarray) -> np.ndarray:
    width = BITS[tensor.dtype]
    first_byte, first_bit = divmod(start * width, 8)
    target = out if width >= 8 else np.empty((first_bit + out.size * width + 7) // 8, np.uint8)
    done = os.preadv(descriptor, [target.data], tensor.offset + first_byte)
    while done < target.nbytes:
        more = os.preadv(descriptor, [target.view(np.uint8)[done:].data], tensor.offset + first_byte + done)
        if not more:
            raise damage(tensor.file, f"{tensor.file.name} was truncated while it was being read.")
        done += more
    if width >= 8:
        return out
    digits = np.unpackbits(target, bitorder="little")[first_bit : first_bit + out.size * width]
    return np.packbits(digits.reshape(-1, width), axis=1, bitorder="little").ravel()
