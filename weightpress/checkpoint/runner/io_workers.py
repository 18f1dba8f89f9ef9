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
from weightpress.checkpoint.io.safetensors_file import TensorLocation, as_bytes
from weightpress.checkpoint.stored_weight import StoredWeight
from weightpress.errors import WeightpressError

WorkResult = TypeVar("WorkResult")
Work = Callable[[StoredWeight, "IOWorker"], WorkResult]

CHUNK = 16 << 20  # bytes that pass through a thread's buffer at once
_IN_FLIGHT = (64 << 20, 2 << 30)  # bounds on three times the largest weight


class IOWorker:
    """One thread's stream and pinned buffer. Make it in that thread.

    `turn` limits how many threads compute at once: hold it around encoding and decoding.
    """

    def __init__(self, device: torch.device, backend: Backend, turn: threading.Semaphore) -> None:
        self.device, self.backend, self.turn = device, backend, turn
        if on_gpu := device.type == "cuda":
            # A new thread is on GPU 0, where its stream and pinned memory would open a context.
            torch.cuda.set_device(device)
        self.stream = torch.Stream(device) if on_gpu else nullcontext()
        self._buffer = torch.empty(CHUNK, dtype=torch.uint8, device="cpu", pin_memory=on_gpu)

    @property
    def direct(self) -> bool:
        return self.device.type == "cpu"

    def store(self, location: TensorLocation, tensor: torch.Tensor) -> None:
        """Write a tensor. From a GPU it passes through the pinned buffer, a chunk at a time."""
        if self.direct:
            location.write(tensor)
            return
        data = as_bytes(tensor, location.spec)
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
    """Each weight with its result, in order. Close the iterator to stop the threads."""
    cores, local = torch.get_num_threads(), threading.local()
    # The reference works in small tiles, which several threads do better apart than together.
    # Triton compiles and interprets in one thread at a time.
    on_cpu = (device.type, backend) == ("cpu", "torch")
    computing = min(cores, 4) if on_cpu else 1
    turn, threads = threading.Semaphore(computing), computing + (1 if on_cpu else 3)
    largest = max((weight.spec.nbytes for weight in weights), default=0)
    room = min(max(3 * largest, _IN_FLIGHT[0]), _IN_FLIGHT[1])

    # Once glibc has freed a block of this size, it reuses smaller ones. Until then it maps each
    # tile anew, and the page faults take longer than the arithmetic.
    torch.empty(CHUNK, dtype=torch.uint8, device="cpu")

    def run(weight: StoredWeight) -> WorkResult:
        if not hasattr(local, "worker"):
            torch.get_num_threads()  # a thread's first use of torch would undo the next line
            torch.set_num_threads(cores // computing)
            local.worker = IOWorker(device, backend, turn)
        with local.worker.stream, out_of_memory_handler(weight):
            return work(weight, local.worker)

    pending: deque[tuple[StoredWeight, Future[WorkResult]]] = deque()
    pool = ThreadPoolExecutor(threads, "weightpress")
    try:
        for weight in weights:
            while pending and (
                len(pending) >= 16 * threads
                or weight.spec.nbytes + sum(w.spec.nbytes for w, _ in pending) > room
            ):
                first, future = pending.popleft()
                yield first, future.result()
            pending.append((weight, pool.submit(run, weight)))
        for weight, future in pending:
            yield weight, future.result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)
