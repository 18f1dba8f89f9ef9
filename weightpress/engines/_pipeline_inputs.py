"""Runs a diffusers pipeline on the user's prompts, to record what its models are called with."""

import inspect
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from weightpress.calibration.settings import Calibration, Call
from weightpress.errors import InputError, foreign_errors


def record_inputs(
    pipeline: Any, models: Mapping[str, torch.nn.Module], calibration: Calibration
) -> dict[str, Calibration]:
    """For each model that ran, at most `samples` of its calls, spread over prompts and steps."""
    if not isinstance(calibration.data, list) or not calibration.data:
        raise InputError(
            "a pipeline is calibrated on a list of prompts, or of dicts of its arguments"
        )
    runs = calibration.data[: calibration.samples]
    calls: dict[str, list[Call]] = defaultdict(list)  # of the current run
    kept: dict[str, list[Call]] = defaultdict(list)

    def record(name: str, _: torch.nn.Module, args: Any, kwargs: Any) -> None:
        copy = tree_map_only(torch.Tensor, lambda t: t.to("cpu", copy=True), (args, kwargs))
        calls[name].append(Call(*copy))

    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng())
        torch.manual_seed(calibration.seed)
        for name, model in models.items():
            hook = model.register_forward_pre_hook(partial(record, name), with_kwargs=True)
            stack.enter_context(hook)
        for number, run in enumerate(runs):
            with foreign_errors(f"the pipeline fails on sample {number}"):
                _run(pipeline, run)
            for name, found in calls.items():
                count = min(calibration.samples // len(runs), len(found))
                phase = (number + 0.5) / len(runs)  # so that each prompt gives other steps
                kept[name] += [found[int((i + phase) * len(found) / count)] for i in range(count)]
            calls.clear()
    return {name: replace(calibration, data=found) for name, found in kept.items()}


def _run(pipeline: Any, sample: Any) -> None:
    if isinstance(sample, Mapping):
        pipeline(**sample)
    elif "prompt" in inspect.signature(pipeline.__call__).parameters:
        pipeline(prompt=sample)
    else:  # such as DiT's class labels
        pipeline(sample)
