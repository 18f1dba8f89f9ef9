"""`pack_model` with a calibration."""

import warnings
from functools import partial
from typing import Any

from weightpress.backends import Backend, resolve_backend
from weightpress.calibration.block import BlockResult
from weightpress.calibration.ranks import Ranks
from weightpress.calibration.run import (
    Calibrator,
    Store,
    evaluating,
    remarks,
    rounded_tables,
    solvable,
)
from weightpress.calibration.samples import make_samples
from weightpress.calibration.settings import Calibration
from weightpress.checkpoint.io.source import open_source
from weightpress.checkpoint.tokenizer import has_tokenizer, tokenizer_of
from weightpress.planning.plan import Plan
from weightpress.planning.pruning import Pruning


def calibrate_live(
    model: Any, plan: Plan, calibration: Calibration, backend: Backend
) -> BlockResult:
    """The results of all blocks as one. The model is not changed."""
    weights = solvable(model, plan, plan.weights)
    backend = resolve_backend(backend, model.get_parameter(weights[0].parameter).device)
    with evaluating(model):
        samples = make_samples(calibration, model, partial(_tokenizer, model))
    vectors = {name: p.dtype for name, p in model.named_parameters() if p.ndim == 1}
    pruning, store = Pruning(plan.prune) if plan.prune else None, Store()
    smooths = calibration.smooth and not hasattr(model, "peft_config")  # an adapter may be off
    dtypes = vectors if smooths else None
    calibrator = Calibrator(
        model, weights, dtypes, pruning, backend, store, Ranks(), (), rounded_tables(plan.weights)
    )
    calibrator.survey(samples)
    calibrator.run(samples, lambda *_: None)
    whole = BlockResult()
    for result in store.results.values():
        whole.solved |= result.solved
        whole.rescaled |= result.rescaled
        whole.idle_experts += result.idle_experts
    for remark in remarks(plan.weights, set(whole.solved), whole.idle_experts):
        warnings.warn(remark, stacklevel=3)
    return whole


def _tokenizer(model: Any) -> Any:
    """That of the checkpoint which the model was loaded from, if there is one."""
    source = open_source(model.name_or_path) if model.name_or_path else None
    return tokenizer_of(source) if source and has_tokenizer(source) else None
