"""A stand-in for the GPU, which runs a toy kernel with a fault for some candidates."""

import json
import os
import time

import torch

from weightpress.autotune import gpu, store
from weightpress.autotune.space import Job, Problem, combinations
from weightpress.autotune.targets import TARGETS
from weightpress.specs import Spec
from weightpress.sweep import cases, catalog, workers

GPU = "Test GPU"
WEIGHT = Spec((64, 128), torch.bfloat16)
SPILLS, TOO_LARGE, WRONG, CRASHES, HANGS, CROWDED = range(10, 16)


class Toy:
    """Its candidate B takes B + 1 us, and the dense matmul 100 / M. Every timing is logged."""

    def __init__(self, device, folder):
        self.device, self.folder, self.target = device, folder, TARGETS["sm_90"]

    def start(self):
        gpu.time_us = lambda call: call()

    def _build(self, case):
        setup = json.loads((self.folder / "setup").read_text())

        def launch(config):
            with (self.folder / "log").open("a") as log:
                print(self.device, case.operation, config["B"], file=log)
            if config["B"] == CRASHES:
                os.abort()
            if config["B"] == CROWDED:
                raise RuntimeError("CUDA error: out of memory")
            time.sleep(600 if config["B"] == HANGS else setup["delay"])
            return config["B"] + 1.0

        problem = Problem(f"toy.{case.operation}", case.weight.dtype, 64, 128, case.bucket)
        sources = [setup["edited"] == case.operation]
        space = combinations(B=setup["space"])
        job = Job(problem, torch.device("cpu"), {"B": 5}, lambda: space, launch, sources)
        return cases.CaseJob(job, lambda c: c["B"] != WRONG, case.M and (lambda: 100 / case.M))


class ToyCompiler(Toy, workers.CompileWorker):
    def describe(self, case):
        job = self._build(case).job
        return job.problem, store.cache_key(job), job.candidates()

    def compile(self, case, config):
        spills, shared = 8 * (config["B"] in (5, SPILLS)), 10**6 * (config["B"] == TOO_LARGE)
        return {"registers": 32, "spill_bytes": spills, "shared_bytes": shared}

    def catalog(self):
        operations = ("encode", "decode", "matmul")
        jobs = [self._build(cases.Case(name, None, WEIGHT)).job for name in operations]
        catalog._sample_jobs = lambda: jobs
        return catalog.Catalog()


class ToyTimer(Toy, workers.TimingWorker):
    def identify(self):
        return GPU, self.target


class Bench:
    """The test's side: it sets the toy's search space, and reads the log of timings."""

    def __init__(self, folder):
        self.folder, self.gpus = folder, 1
        self.set()

    def set(self, space=(1, 2, 3, 4), edited=None, delay=0):
        setup = {"space": space, "edited": edited, "delay": delay}
        (self.folder / "setup").write_text(json.dumps(setup))

    def timed(self):
        """The (GPU, operation, B) of each launch since the last call."""
        (log := self.folder / "log").touch()
        lines = [line.split() for line in log.read_text().splitlines()]
        log.unlink()
        return [(int(device), operation, int(B)) for device, operation, B in lines]
