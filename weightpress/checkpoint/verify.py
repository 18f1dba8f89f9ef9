"""`verify`: compare a compressed checkpoint with its source."""

from dataclasses import replace

import torch

from weightpress.backends import Backend, resolve_backend, resolve_device
from weightpress.bits import as_integers, same_bits
from weightpress.checkpoint.casting import parse_dtype, with_dtype
from weightpress.checkpoint.dialects.gguf.tensors import text_name
from weightpress.checkpoint.digests import STATIC_SCALES, STATIC_SUFFIXES, digest_of
from weightpress.checkpoint.io.source import Address, Location, Source
from weightpress.checkpoint.reader import Checkpoint, checkpoint_of, open_any, open_dense
from weightpress.checkpoint.report import (
    Progress,
    Report,
    TensorReport,
    describe,
    join_reports,
    relative_error,
)
from weightpress.checkpoint.runner.io_workers import out_of_memory_handler
from weightpress.errors import InputError
from weightpress.ops import decode
from weightpress.packed import Packed
from weightpress.planning.encoding import PlanEncoder
from weightpress.planning.plan import ModelWeight
from weightpress.specs import Spec


def verify(
    src: Location,
    out: Location,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    backend: Backend = "auto",
    device: torch.device | str | None = None,
    progress: Progress | None = None,
) -> Report:
    """Report the error of each tensor of `out` against the dense model `src`.

    If weightpress wrote `out`, each tensor is also encoded again, by the reference and on the CPU,
    and the report is not `ok` if one stored byte differs. A tensor that calibration has changed is
    checked against its recorded digest instead. `revision` and `subfolder` are of `src`.
    """
    device = resolve_device(device)
    backend = resolve_backend(backend, device)
    progress = progress or (lambda done, total: None)
    result = open_any(Address(out, pipeline=True))
    source = open_dense(Address(src, revision, subfolder, pipeline=bool(result.components)))
    if not result.components:
        return _verify_model(checkpoint_of(result), source, backend, device, progress)
    if odd := result.components.keys() ^ source.components.keys():
        raise InputError(f"only one of {result.name} and {source.name} has a model {min(odd)}")
    reports = {}
    for name, model in result.components.items():
        checkpoint, original = checkpoint_of(model), checkpoint_of(source.components[name])
        if checkpoint.ours and not original.config:
            reports[name] = _verify_model(checkpoint, original.source, backend, device, progress)
        else:
            reports[name] = _verify_copy(checkpoint, original)
    return join_reports(reports)


def _verify_copy(copy: Checkpoint, original: Checkpoint) -> Report:
    """A model of a pipeline that was not compressed must have the values of its source."""

    def problem(key: str) -> str | None:
        if key not in original.source.specs:
            return "the source has no such tensor"
        stored = copy.source.read(key)  # `save_pretrained` writes the dtype that was loaded
        return _difference("it", stored, original.source.read(key).to(stored.dtype))

    rows = []
    for weight in copy.weights.values():
        found = next(filter(None, map(problem, weight.stored)), None)
        rows.append(describe(weight, None if found else 0.0, found))
    for name in sorted(original.weights.keys() - copy.weights.keys()):
        rows.append(replace(describe(original.weights[name], problem="it is missing"), nbytes=0))
    return Report(tuple(rows))


def _verify_model(
    checkpoint: Checkpoint,
    source: Source,
    backend: Backend,
    device: torch.device,
    progress: Progress,
) -> Report:
    if checkpoint.cast:
        source = with_dtype(source, parse_dtype(checkpoint.cast))
    names = {text_name(n) if checkpoint.source.is_gguf else n: n for n in source.specs}
    specs = {name: source.specs[own] for name, own in names.items()}
    if not checkpoint.weights.keys() & specs.keys():
        raise InputError(f"{checkpoint.source.name} and {source.name} share no tensor name")

    def load(weight: ModelWeight) -> torch.Tensor:
        return weight.orient(source.read(names[weight.name]))

    paired = [w for w in checkpoint.weights.values() if specs.get(w.name) == w.spec]
    encoder = PlanEncoder(paired, load, checkpoint.pruning, "torch")
    rows, notes = [], []
    done, total = 0, sum(weight.spec.nbytes for weight in checkpoint.weights.values())
    for weight in checkpoint.weights.values():
        progress(done, total)
        if weight.name in specs:
            with out_of_memory_handler(weight):
                original = source.read(names[weight.name])
                rows.append(_compare(checkpoint, weight, original, encoder, backend, device))
        else:
            rows.append(describe(weight, problem="the source has no such tensor"))
        done += weight.spec.nbytes
    progress(total, total)
    for name in sorted(specs.keys() - checkpoint.weights.keys()):
        row = describe(ModelWeight(name, specs[name]), problem="it is missing")
        rows.append(replace(row, nbytes=0))

    if digest := checkpoint.weight_digests.get(STATIC_SCALES):
        static = (name for name in checkpoint.source.specs if name.endswith(STATIC_SUFFIXES))
        scales = {name: checkpoint.source.read(name) for name in static if name not in specs}
        if digest_of(scales) != digest:
            stand_in = ModelWeight(STATIC_SCALES, Spec((0,), torch.float32))
            rows.append(describe(stand_in, problem="their bytes do not match their digest"))
    if count := len(checkpoint.weight_digests.keys() - {STATIC_SCALES}):
        notes.append(
            f"{count} tensors were calibrated, and cannot be encoded again. They were checked "
            "against the digests in config.json. `eval --original` tells how good they are."
        )
    if not checkpoint.ours:
        # Other tools add and drop tied copies and buffers, so an unpaired tensor is only a note.
        unpaired = specs.keys() ^ checkpoint.weights.keys()
        why = (
            "A GGUF file does not say how it was encoded"
            if checkpoint.source.is_gguf
            else "weightpress did not compress this checkpoint"
        )
        notes.append(f"{why}, so only errors are reported.")
        notes += [f"{row.name}: {row.problem}." for row in rows if row.name in unpaired]
        rows = [replace(r, problem=None) if r.name in unpaired else r for r in rows]
    return Report(tuple(rows), backend, str(device), tuple(notes))


def _compare(
    checkpoint: Checkpoint,
    weight: ModelWeight,
    original: torch.Tensor,
    encoder: PlanEncoder,
    backend: Backend,
    device: torch.device,
) -> TensorReport:
    """The report's row for a weight that both checkpoints have."""
    wanted = Spec.of(original)
    if weight.spec.shape != wanted.shape or (checkpoint.ours and weight.spec != wanted):
        return describe(weight, problem=f"it is {weight.spec}, but the source's is {wanted}")
    if digest := checkpoint.weight_digests.get(weight.name):
        parts = checkpoint.parts(checkpoint.weights[weight.name], "cpu")
        own, _, origin = str(digest).partition("-")
        if digest_of(parts or checkpoint.source.read(weight.name)) != own:
            return describe(weight, problem="its bytes do not match its digest")
        foreign = origin and origin != digest_of(original)
        return describe(weight, problem="it was calibrated from other values" if foreign else None)
    if weight.format is None:
        stored = checkpoint.source.read(weight.name)
        problem = _difference("it", stored, original) if checkpoint.ours else None
        return describe(weight, relative_error(stored, original), problem)

    try:
        packed = checkpoint.packed(weight)
    except InputError as error:
        return describe(weight, problem=str(error).removeprefix(f"tensor {weight.name}: "))
    matrix = weight.orient(original)
    problem = _encode_again(weight, matrix, encoder, packed) if checkpoint.ours else None
    decoded = decode(packed.to(device), backend=backend)
    return describe(weight, relative_error(decoded, matrix), problem)


def _encode_again(
    weight: ModelWeight, matrix: torch.Tensor, encoder: PlanEncoder, packed: Packed
) -> str | None:
    """How the stored tensors differ from a new encoding of the source's `matrix`, if they do."""
    try:
        expected = encoder.encode(weight, matrix).tensors
    except InputError as error:
        return f"the source does not encode to it: {error}"
    found = (_difference(part, t, expected.get(part)) for part, t in packed.tensors.items())
    return "; ".join(filter(None, found)) or None


def _difference(name: str, stored: torch.Tensor, expected: torch.Tensor | None) -> str | None:
    """A phrase that says how the two tensors differ, or None if they are the same to the bit."""
    if expected is None:
        return f"{name} should not be there"
    if Spec.of(stored) != Spec.of(expected):
        return f"{name} is {Spec.of(stored)}, not {Spec.of(expected)}"
    if same_bits(stored, expected):
        return None
    count = int((as_integers(stored) != as_integers(expected)).count_nonzero())
    return f"{name} differs in {count} of {stored.numel()} elements"
