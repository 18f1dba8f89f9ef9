"""A desk in a process of its own, which is replaced when it crashes or hangs."""

import multiprocessing
import os
import re
import signal
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from weightpress.errors import InputError, WeightpressError
from weightpress.sweep.desks import Desk

SECONDS = {"compile": 300.0, "load": 600.0, "time": 60.0}  # after which a call has hung
_CROWDED = re.compile("out of memory|ALLOC_FAILED|allocate|busy or unavailable")


class CallError(WeightpressError):
    """A call raised, crashed or hung. Unless it is `lasting`, another try may go well."""

    def __init__(self, message: str, lasting: bool = True) -> None:
        super().__init__(message)
        self.lasting = lasting


def compiler_count(timers: int, largest: int) -> int:
    """One for each spare core, as far as memory lets each hold a weight of `largest` bytes."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 2
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    wanted = min(max(cores - timers, 2), 16)
    return max(min(wanted, memory // (8 * largest + 10**9)), 1)


def _serve(desk: Desk, line: Connection) -> None:
    """Answers with a result and an error: None, an InputError, or the arguments of a CallError."""
    os.setpgid(0, 0)  # so that a compiler that it has started ends with it
    os.dup2(2, 1)  # what Triton prints must not get into the results
    desk.enter()
    with suppress(EOFError, BrokenPipeError):
        while True:
            method, arguments = line.recv()
            try:
                line.send((getattr(desk, method)(*arguments), None))
            except InputError as error:
                line.send((None, error))
            except Exception as error:
                text = " ".join(str(error).split())
                passing = isinstance(error, MemoryError | OSError) or _CROWDED.search(text)
                line.send((None, (f"{type(error).__name__}: {text[-300:]}", not passing)))


class Worker:
    def __init__(self, desk: Desk) -> None:
        self._desk, self._closed = desk, False
        self._running: tuple[Any, Connection] | None = None

    def call(self, seconds: float, method: str, *arguments: Any) -> Any:
        if self._closed:
            raise CallError("the sweep was stopped", lasting=False)
        process, line = self._running = self._running or self._start()
        try:
            line.send((method, arguments))
            if line.poll(seconds):
                result, error = line.recv()
            else:
                result, error = None, (f"it hung for {seconds:g} s", True)
        except (EOFError, OSError):
            process.join(5)
            killed = self._closed or process.exitcode in (-signal.SIGKILL, -signal.SIGTERM)
            result, error = None, (f"it crashed, with status {process.exitcode}", not killed)
        if isinstance(error, InputError):
            raise error
        if error:
            self._stop()  # after a fault, a GPU's context is of no more use
            raise CallError(*error)
        return result

    def _start(self) -> tuple[Any, Connection]:
        # The server has imported torch but used no GPU, so its children start at once.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(self._desk, theirs), daemon=True)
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
