"""Checks, times and tunes the kernels, going on from where the last call stopped.

Start it through bench/gpu_run.sh, which adds the peers, a deadline, and a new start after a crash.
"""

import argparse
import faulthandler
import json
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path
from typing import NoReturn

import torch

from bench import plan, results
from bench.plan import Stage
from bench.results import Log
from bench.steps import Measurement, Row, Setup, Step
from bench.targets import SHAPES
from weightpress.autotune.targets import TARGETS, Target
from weightpress.backends import resolve_device
from weightpress.errors import InputError
from weightpress.sweep.precompile import precompile

_HUNG_SECONDS = 300  # a step that gives no new row for this long has hung
_LARGEST = 2 * SHAPES[0][0] * SHAPES[0][1]  # bytes of the largest weight


def compile_stage(name: str, steps: list[Step], where: torch.device | Target) -> Row:
    started, dry_runs = time.monotonic(), [call for step in steps for call in step.dry_runs]
    kernels, cpu_seconds, errors = precompile(dry_runs, where, _LARGEST)
    seconds = time.monotonic() - started
    print(f"== {name}: compiled {len(kernels)} kernels in {cpu_seconds:.0f} CPU s, {seconds:.0f} s")
    if errors:
        print(f"== {len(errors)} of {len(dry_runs)} cases are left to compile later: {errors[0]}")
    return {"stage": name, "kernels": len(kernels), "cpu_seconds": cpu_seconds, "seconds": seconds}


def _warm_up(call: Callable[[], object]) -> None:
    torch.set_num_threads(1)
    call()
    torch.compiler.reset()
    torch.cuda.empty_cache()


def warm_up_peers(steps: list[Step]) -> None:
    """Run the peers in several processes at once, so that they compile on all cores."""
    calls, started = [step.warm_up for step in steps if step.warm_up], time.monotonic()
    room = torch.cuda.mem_get_info()[0] // (10 * _LARGEST)
    count = max(min(os.cpu_count() or 1, room, len(calls)), 1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("forkserver"))
    try:  # what fails here fails again in its step, which reports it
        wait([pool.submit(_warm_up, call) for call in calls], _HUNG_SECONDS)
    finally:
        for process in list(pool._processes.values()):
            process.kill()
        pool.shutdown(cancel_futures=True)
    print(f"== the peers compiled in {time.monotonic() - started:.0f} s")


class StageRunner:
    """Runs stages. The file `marker` names the running step, so that a restart knows of a crash."""

    def __init__(self, setup: Setup, log: Log, marker: Path) -> None:
        self._setup, self._log, self._marker = setup, log, marker
        self._crashes = marker.read_text().splitlines() if marker.exists() else []

    def run(self, stage: Stage) -> None:
        steps = self._log.pending(stage.steps)
        if any(step.dry_runs for step in steps):
            self._log.add(compile_stage(stage.name, steps, self._setup.device))
        if not self._setup.smoke and any(step.warm_up for step in steps):
            warm_up_peers(steps)
        for step in {step.key: step for step in steps}.values():
            crashes = self._crashes.count(step.key)
            if crashes:
                self._report({"error": "it crashed or hung"}, step)
            else:
                self._log.start(step)
            # If a peer spoils the step, our own rows are still worth having.
            for number, measure in enumerate([step.measure, step.without_peers], 1):
                if measure and number > crashes:
                    self._marker.write_text(f"{step.key}\n" * number)
                    if self._measure(measure, step):
                        break
            self._log.finish(step)
            self._marker.unlink(missing_ok=True)

    def _measure(self, measure: Measurement, step: Step) -> bool:
        """Log the measurement's rows, and return whether it ran to its end."""
        ended = False
        try:
            faulthandler.dump_traceback_later(_HUNG_SECONDS, exit=True)
            for row in measure():
                self._report(row, step)
                faulthandler.dump_traceback_later(_HUNG_SECONDS, exit=True)
            ended = True
        except Exception as error:  # the remaining steps may still work
            self._report({"error": results.reason(error)}, step)
        finally:
            faulthandler.cancel_dump_traceback_later()
        if self._setup.device.type == "cuda":
            torch.cuda.synchronize()  # after a fault this raises, and only a new process can go on
            torch.cuda.empty_cache()
        return ended

    def _report(self, row: Row, step: Step) -> None:
        self._log.add(row, step)
        shown = {key: value for key, value in row.items() if value is not None and key != "trials"}
        print(step.key, json.dumps(shown))


class _Deadline(BaseException):
    pass


def _stop(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # `timeout` sends SIGTERM twice
    raise _Deadline


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("bench/gpu_run.sh", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="see bench/README.md")
    parser.add_argument("--smoke", action="store_true", help="small cases; needs no GPU")
    parser.add_argument("--again", action="store_true", help="drop these parts' results first")
    parser.add_argument(
        "--compile-for", choices=TARGETS, help="only compile the first stage; needs no GPU"
    )
    parser.add_argument("--marker", type=Path, required=True, help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args()
    if not (torch.cuda.is_available() or arguments.smoke or arguments.compile_for):
        parser.error("there is no GPU here; only --smoke and --compile-for run without one")
    return arguments


def main() -> int:
    arguments = _parse()
    setup, failures = Setup(resolve_device(None), arguments.smoke), {}
    if setup.device.type != "cuda" and not arguments.compile_for:
        os.environ["TRITON_INTERPRET"] = "1"
    # Named parts are one stage, so that all their kernels compile at once.
    stages = [Stage(" ".join(arguments.parts), [])] if arguments.parts else plan.everything(setup)
    for part in arguments.parts:
        try:
            stages[0].steps.extend(plan.steps_of(part, setup))
        except InputError as error:
            failures[part] = str(error)
    if arguments.compile_for and not failures:
        compile_stage(*stages[0], TARGETS[arguments.compile_for])
        return 0

    log, steps = Log(setup), list({s.key: s for stage in stages for s in stage.steps}.values())
    if arguments.again and not arguments.marker.exists():
        log.forget(steps)
    signal.signal(signal.SIGTERM, _stop)
    try:
        runner = StageRunner(setup, log, arguments.marker)
        for stage in [] if arguments.compile_for else stages:
            runner.run(stage)
    except _Deadline:
        arguments.marker.unlink(missing_ok=True)

    left, failures = log.pending(steps), failures | log.failures(steps)
    print(f"{len(steps) - len(left)} of {len(steps)} steps are done, in {log.path}")
    if left:
        print(f"the deadline has passed; the next call goes on at {left[0].key}")
    for part, why in failures.items():
        print(f"{part}: {why}", file=sys.stderr)
    if failures:
        print("failed:", *failures)
    return int(bool(failures))


if __name__ == "__main__":
    raise SystemExit(main())
