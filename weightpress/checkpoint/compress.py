"""`compress`: a dense checkpoint in, a compressed one out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from weightpress.backends import Backend
from weightpress.checkpoint.io.shards import DEFAULT_SIZE
from weightpress.checkpoint.io.source import Json, Location, Source
from weightpress.checkpoint.io.tensorfile import TensorLocation
from weightpress.checkpoint.plan import make_plan
from weightpress.checkpoint.reader import open_dense
from weightpress.checkpoint.report import Progress, Report, describe, relative_error
from weightpress.checkpoint.runner.output import Output, Work, open_output
from weightpress.checkpoint.runner.pipeline import IOWorker
from weightpress.checkpoint.weights import StoredWeight, naming
from weightpress.errors import InputError
from weightpress.formats.base import Spec, dtype_name
from weightpress.ops import decode, encode_as
from weightpress.planning.planner import Parts, measure
from weightpress.planning.request import Request, make_request
from weightpress.planning.shared_scales import sharing


def compress(
    src: Location,
    out: Location,
    format: str,
    *,
    activations: str | None = None,
    ignore: str | Sequence[str] = (),
    layers: Mapping[str, str] | None = None,
    prune: float | str | None = None,
    max_shard_size: int | str = DEFAULT_SIZE,
    dry_run: bool = False,
    distributed: bool = False,
    backend: Backend = "auto",
    device: torch.device | str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Write the model `src` to the new or empty folder `out`, its linear layers in `format`."""
    request = make_request(format, options, activations, ignore, prune, layers)
    with open_output(
        out,
        max_shard_size=max_shard_size,
        distributed=distributed,
        backend=backend,
        device=device,
        progress=progress,
    ) as output:
        source = open_dense(src, headers_only=dry_run)
        encoder = _Encoder(source, request, output)
        if not dry_run:
            output.begin(source, {"command": "compress", **request.describe()})
        plan = make_plan(source, request, None if dry_run else encoder.measure)
        output.warn(plan.warnings)
        if dry_run:
            rows = tuple(map(describe, plan.weights))
            return Report(rows, None, None, tuple(plan.notes), tuple(plan.warnings))
        errors = output.write(plan.weights, plan.config, encoder.work_for(plan.weights))
    return output.report(plan.weights, errors, plan.notes)


@dataclass(frozen=True)
class _Encoder:
    source: Source
    request: Request
    output: Output

    def _pruned(self, weight: StoredWeight, matrix: torch.Tensor) -> torch.Tensor:
        pruning, format = self.request.pruning, weight.format
        return pruning.apply(matrix, format, self.output.backend) if pruning and format else matrix

    def measure(self, weights: list[StoredWeight]) -> dict[str, Parts]:
        def look(weight: StoredWeight, worker: IOWorker) -> Json | None:
            matrix = weight.orient(worker.fetch(self.source.locations[weight.name]))
            with worker.turn:
                parts = measure(weight, self._pruned(weight, matrix))
            return parts and {k: [spec.shape, dtype_name(spec.dtype)] for k, spec in parts.items()}

        return {
            name: parts and {k: Spec(tuple(s), getattr(torch, d)) for k, (s, d) in parts.items()}
            for name, parts in self.output.survey(weights, look).items()
        }

    def work_for(self, weights: Sequence[StoredWeight]) -> Work:
        source, backend, device = self.source, self.output.backend, self.output.device
        format_of = sharing(
            weights, lambda w: self._pruned(w, w.orient(source.locations[w.name].read().to(device)))
        )

        def work(
            weight: StoredWeight, worker: IOWorker, locations: Mapping[str, TensorLocation]
        ) -> float:
            if weight.format is None:
                worker.copy(source.locations[weight.name], locations[weight.name])
                return 0.0
            matrix = weight.orient(worker.fetch(source.locations[weight.name]))
            with naming(f"tensor {weight.name}"):
                with worker.turn:
                    packed = encode_as(format_of(weight), self._pruned(weight, matrix), backend)
                    error = relative_error(decode(packed, backend=backend), matrix)
                if error == float("inf"):
                    raise InputError(
                        f"its largest weights lie so near the limit of their dtype that "
                        f"{packed.format} would decode them as infinity; ignore this tensor, or "
                        "use a wider dtype"
                    )
                for part, tensor in packed.tensors.items():
                    worker.store(locations[weight.keys[part]], tensor)
            return error

        return work
