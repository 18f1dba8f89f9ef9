"""Keeps a few weights in flight, so that reading, transfers, computing and writing overlap.

Each thread takes one weight through all of these steps, on a GPU in a stream of its own.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import TypeVar

import torch

from weightpress.backends import Backend
from weightpress.checkpoint.io.safetensors_file import TensorLocation
from weightpress.checkpoint.stored_weight import StoredWeight
from weightpress.errors import WeightpressError

WorkResult = TypeVar("WorkResult")
Work = Callable[[StoredWeight, "IOWorker"], WorkResult]

CHUNK = 16 << 20  # bytes that pass through a thread's buffer at once
_IN_FLIGHT = (64 << 20, 2 << 30)  # the least and the most bytes of dense weights to allow in flight


class IOWorker:
    """One thread's stream and pinned buffer. Make it in that thread.

    Hold `compute_lock` around encoding and decoding: it limits how many threads compute at once.
    """

    def __init__(self, device: torch.device, backend: Backend, lock: threading.Semaphore) -> None:
        self.device, self.backend, self.compute_lock = device, backend, lock
        if on_gpu := device.type == "cuda":
            # A new thread is on GPU 0, where its stream and pinned memory would open a context.
            torch.cuda.set_device(device)
        self.stream = torch.Stream(device) if on_gpu else nullcontext()
        self._buffer = torch.empty(CHUNK, dtype=torch.uint8, device="cpu", pin_memory=on_gpu)

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    def store(self, location: TensorLocation, tensor: torch.Tensor) -> None:
        """Write a tensor. From a GPU it passes through the pinned buffer, a chunk at a time."""
        if self.on_cpu:
            location.write(tensor)
            return
        data = location.bytes_of(tensor)
        for at in range(0, len(data), CHUNK):
            location.write_bytes(at, self._buffer[: len(data) - at].copy_(data[at : at + CHUNK]))


@contextmanager
def out_of_memory_handler(weight: StoredWeight) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate" in str(error):
            raise WeightpressError(
                f"tensor {weight.name} ({weight.spec}) does not fit in the device's memory"
            ) from error
        raise


def stream(
    weights: Sequence[StoredWeight], work: Work[WorkResult], device: torch.device, backend: Backend
) -> Generator[tuple[StoredWeight, WorkResult], None, None]:
    """Run `work` on threads, and yield each weight with its result, in order. Close it to stop."""
    cores, local = torch.get_num_threads(), threading.local()
    # The reference works in small tiles, so on a CPU it is faster to give each thread a weight than
    # to share one among all cores. Triton compiles and interprets in only one thread at a time.
    on_cpu = (device.type, backend) == ("cpu", "torch")
    computing = min(cores, 4) if on_cpu else 1
    lock, threads = threading.Semaphore(computing), computing + (1 if on_cpu else 3)
    largest = max((weight.spec.nbytes for weight in weights), default=0)
    max_bytes = min(max(3 * largest, _IN_FLIGHT[0]), _IN_FLIGHT[1])

    # Allocate and free a large block, which raises glibc's mmap threshold. Otherwise glibc maps
    # each tile anew, and the page faults take longer than the arithmetic.
    torch.empty(CHUNK, dtype=torch.uint8, device="cpu")

    def run(weight: StoredWeight) -> WorkResult:
        if not hasattr(local, "worker"):
            torch.get_num_threads()  # a thread's first use of torch would undo the next line
            torch.set_num_threads(cores // computing)
            local.worker = IOWorker(device, backend, lock)
        with local.worker.stream, out_of_memory_handler(weight):
            return work(weight, local.worker)

    pending: deque[tuple[StoredWeight, Future[WorkResult]]] = deque()
    pool = ThreadPoolExecutor(threads, "weightpress")
    try:
        for weight in weights:
            while pending and (
                len(pending) >= 16 * threads
                or weight.spec.nbytes + sum(w.spec.nbytes for w, _ in pending) > max_bytes
            ):
                first, future = pending.popleft()
                yield first, future.result()
            pending.append((weight, pool.submit(run, weight)))
        for weight, future in pending:
            yield weight, future.result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)
