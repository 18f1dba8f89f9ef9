"""Runs workers in child processes, so that a kernel which crashes or hangs cannot end a sweep."""

import multiprocessing
import os
import queue
import re
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any

from weightpress.autotune.targets import Target
from weightpress.errors import InputError, WeightpressError
from weightpress.sweep.workers import CompileWorker, Worker

# Seconds after which a worker's method counts as hung. The methods not listed get 300.
TIMEOUTS = {"time": 60, "identify": 600, "load": 600, "rebenchmark": 600}
# Errors that tell of a busy machine, and not of a fault in the candidate.
_TRANSIENT = re.compile("out of memory|ALLOC_FAILED|allocate|busy or unavailable")
_STARTING = threading.Lock()


class WorkerError(WeightpressError):
    """A worker's method raised, crashed or hung. If it is `transient`, a retry may succeed."""

    def __init__(self, message: str, transient: bool = False) -> None:
        super().__init__(message)
        self.transient = transient


def _serve(worker: Worker, pipe: Connection) -> None:
    """The child's loop: receive a method and its arguments, and send its result or its error."""
    os.setpgid(0, 0)  # so that killing the group also ends any ptxas that Triton has started
    os.dup2(2, 1)  # what Triton prints must not mix with the results on stdout
    worker.start()
    with suppress(EOFError, BrokenPipeError):
        while True:
            method, arguments = pipe.recv()
            try:
                pipe.send(getattr(worker, method)(*arguments))
            except InputError as error:
                pipe.send(error)
            except Exception as error:
                text = " ".join(str(error).split())
                transient = isinstance(error, MemoryError | OSError) or _TRANSIENT.search(text)
                pipe.send(WorkerError(f"{type(error).__name__}: {text[-300:]}", bool(transient)))


@contextmanager
def _hiding_main() -> Iterator[None]:
    """A child would first run the user's script again, which need not have a guard against that."""
    with _STARTING:
        main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            yield
        finally:
            sys.modules["__main__"] = main


class WorkerProcess:
    """A worker's child process. It starts at the first call, and again after a WorkerError."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._closed = worker, False
        self._running: tuple[Any, Connection] | None = None

    def call(self, method: str, *arguments: Any) -> Any:
        if self._closed:
            raise WorkerError("the sweep was stopped", transient=True)
        process, pipe = self._running = self._running or self._start()
        timeout = TIMEOUTS.get(method, 300)
        try:
            pipe.send((method, arguments))
            result = pipe.recv() if pipe.poll(timeout) else WorkerError(f"it hung for {timeout} s")
        except (EOFError, OSError):
            process.join(5)
            killed = self._closed or process.exitcode in (-signal.SIGKILL, -signal.SIGTERM)
            result = WorkerError(f"it crashed, with status {process.exitcode}", transient=killed)
        if isinstance(result, WorkerError):
            self._stop()  # after a fault, the process's CUDA context is unusable
        if isinstance(result, Exception):
            raise result
        return result

    def _start(self) -> tuple[Any, Connection]:
        # The fork server has imported torch but used no GPU, so its children start at once.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(self._worker, theirs), daemon=True)
        with _hiding_main():
            process.start()
        theirs.close()
        return process, ours

    def _stop(self) -> None:
        running, self._running = self._running, None
        if running and running[0].exitcode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(running[0].pid, signal.SIGKILL)
            running[0].kill()

    def close(self) -> None:
        self._closed = True
        self._stop()


class CompilePool:
    """A CompileWorker for each spare core, as far as memory lets each hold the largest weight."""

    def __init__(self, target: Target, weight_bytes: int = 0, busy_cores: int = 0) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 2
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        count = min(max(cores - busy_cores, 2), 16, memory // (8 * weight_bytes + 10**9)) or 1
        self._processes = [WorkerProcess(CompileWorker(target)) for _ in range(count)]
        self._idle: queue.LifoQueue[WorkerProcess] = queue.LifoQueue()
        for process in self._processes:
            self._idle.put(process)
        self._threads = ThreadPoolExecutor(count)

    def call(self, method: str, *arguments: Any) -> Any:
        """Run a method in the next idle process, without waiting for what `submit` has queued."""
        process = self._idle.get()
        try:
            return process.call(method, *arguments)
        finally:
            self._idle.put(process)

    def submit(self, method: str, *arguments: Any) -> Future[Any]:
        """Queue a call. After `close`, its result is a WorkerError."""
        return self._threads.submit(self.call, method, *arguments)

    def close(self) -> None:
        for process in self._processes:
            process.close()
