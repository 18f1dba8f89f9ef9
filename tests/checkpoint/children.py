"""Commands in real processes, forked from one that has done the slow imports."""

import multiprocessing
import os
import resource
import signal
import sys
import time

from weightpress.checkpoint.io.safetensors_file import TensorLocation
from weightpress.cli import main

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "transformers.models.llama.modeling_llama"])


def signal_at(count, folder, number=signal.SIGKILL):
    """At the process's nth change to anything in `folder`."""
    events, seen = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir"), iter(range(1 << 30))

    def hook(event, arguments):
        if event in events and str(arguments[0]).startswith(str(folder)) and next(seen) == count:
            os.kill(os.getpid(), number)

    sys.addaudithook(hook)


def after_writes(count, action):
    """Then the disk is full, or the process dies, or it hangs.

    Threads write in any order, so the first shard is spared: there is always one to resume from.
    """
    write, seen = TensorLocation.write_bytes, iter(range(1 << 30))

    def counted(location, *arguments):
        if next(seen) >= count and not location.path.name.endswith("-0.draft"):
            if action == "full":
                location = location._replace(path=type(location.path)("/dev/full"))
            elif action == "die":
                while not any(location.path.parent.glob("*.done")):
                    time.sleep(0.01)
                time.sleep(0.5)  # for the records of the other shards before this
                os.kill(os.getpid(), signal.SIGKILL)
            else:
                time.sleep(action)
        write(location, *arguments)

    TensorLocation.write_bytes = counted


def _run(arguments, log, environment, trouble):
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with open(log, "w") as sys.stdout:
        sys.stderr, sys.argv = sys.stdout, ["weightpress", *map(str, arguments)]
        if trouble:
            trouble[0](*trouble[1:])
        try:
            main()
        finally:
            print("peak", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)


class Child:
    def __init__(self, log, *arguments, trouble=None, environment=None):
        self.log = log
        self.process = _CONTEXT.Process(
            target=_run, args=(arguments, log, environment or {}, trouble), daemon=True
        )
        self.process.start()

    def wait(self):
        self.process.join(120)
        assert self.process.exitcode is not None
        return self.process.exitcode

    @property
    def text(self):
        return self.log.read_text()
