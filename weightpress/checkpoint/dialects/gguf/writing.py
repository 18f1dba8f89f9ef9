"""Lays a Hugging Face model out as one GGUF file. Whatever can be refused is refused at once."""

import importlib.util
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from weightpress._version import __version__
from weightpress.bits import same_bits
from weightpress.checkpoint.dialects.gguf import architectures, mixes, rope, vocabulary
from weightpress.checkpoint.dialects.gguf.tensors import (
    EMBEDDING,
    HEAD,
    Link,
    experts_of,
    links,
    text_name,
)
from weightpress.checkpoint.dialects.manifest import dense_config
from weightpress.checkpoint.io.container import Shard
from weightpress.checkpoint.io.filenames import ADAPTER_CONFIG
from weightpress.checkpoint.io.gguf_file import DTYPES, Record, import_gguf, make_header
from weightpress.checkpoint.io.safetensors_file import TensorLocation
from weightpress.checkpoint.io.source import Json, Source
from weightpress.checkpoint.stored_weight import StoredWeight
from weightpress.errors import BackendError, InputError, error_context
from weightpress.formats.base import Format
from weightpress.formats.gguf import GGUF_FORMATS, GgufFormat
from weightpress.planning.architectures import load_config
from weightpress.planning.plan import ModelWeight, Plan
from weightpress.planning.remarks import idle_patterns
from weightpress.planning.request import Request, matches
from weightpress.planning.roles import Role
from weightpress.specs import FLOATS, Spec

_FLOAT_TYPES = {dtype: name for name, dtype in DTYPES.items()}
_TOWER = re.compile(r"(^|\.)(vision_tower|multi_modal_projector)\.")


def _full_config(settings: Json) -> Json:
    """The text model's, with the defaults of its class."""
    if not importlib.util.find_spec("transformers"):
        raise BackendError(
            'writing GGUF needs transformers: pip install "weightpress[transformers]"'
        )
    config: Json = load_config(dense_config(settings)).get_text_config().to_dict()
    heads = config["num_attention_heads"]
    config["head_dim"] = config.get("head_dim") or config["hidden_size"] // heads
    return config


class GgufLayout:
    """`specs` are those of the dense model. `links` has the ones that go into the file."""

    def __init__(self, source: Source, specs: Mapping[str, Spec]) -> None:
        self.warnings: list[str] = []
        with error_context(source.name):
            self._architecture = architecture = architectures.architecture_of(source.config)
            self._config = config = _full_config(source.config)
            self.links = self._link(source, specs)
            # Those that llama.cpp can have quantized. It needs the rest in fp32.
            self.matrices = {
                name
                for name, link in self.links.items()
                if len(link.shape) == 2 and "_gate_inp" not in link.name
            }
            shapes = {link.name: specs[name].shape for name, link in self.links.items()}
            config["tie_word_embeddings"] = HEAD not in shapes
            keys, self._extras = rope.to_metadata(architecture, config)
            keys = architectures.to_metadata(architecture, config, shapes) | keys
            self._metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
            self._metadata |= vocabulary.to_metadata(source, shapes[EMBEDDING][0], self.warnings)
        window = config.get("sliding_window") or config["max_position_embeddings"]
        if architecture in ("llama", "phi3") and window < config["max_position_embeddings"]:
            self.warnings.append(
                f"llama.cpp ignores this model's sliding window, and differs after {window} tokens."
            )
        if rope.LONG in self._extras:
            original = keys["rope.scaling.original_context_length"]
            self.warnings.append(
                f"llama.cpp uses the rope for long texts whenever its context is over {original} "
                f"tokens. Run shorter texts with -c {original}."
            )
        self.extra_bytes = sum(table.nbytes for table in self._extras.values())
        if ADAPTER_CONFIG in source.side_files:
            self.warnings.append("The adapter beside the model is left out of the GGUF file.")

    def _link(self, source: Source, specs: Mapping[str, Spec]) -> dict[str, Link]:
        if self._config["num_hidden_layers"] > len(specs):
            raise InputError(
                f"it has {len(specs)} tensors for {self._config['num_hidden_layers']} blocks"
            )
        known = links(self._architecture, self._config)
        names = {
            text_name(n): n for n in specs if not (_TOWER.search(n) or n.endswith(".inv_freq"))
        }
        if any(map(_TOWER.search, specs)):
            self.warnings.append(
                "The GGUF file holds only the text model, without the vision tower."
            )
        if stray := names.keys() - known.keys():
            raise InputError(f"llama.cpp has no place for its tensor {names[min(stray)]}")
        tied = self._config["tie_word_embeddings"]
        needed = (
            n for n, link in known.items() if link.required or (link.name == HEAD and not tied)
        )
        if missing := next((name for name in needed if name not in names), None):
            raise InputError(f"it lacks the tensor {missing}")
        tables = [names.get(name) for name in ("model.embed_tokens.weight", "lm_head.weight")]
        dense = [name for name in tables if name and source.specs.get(name) == specs[name]]
        if tied and len(dense) == 2 and (not source.paths or same_bits(*map(source.read, dense))):
            del names["lm_head.weight"]
        for name, own in names.items():
            known[name].check(specs[own].shape)
            if specs[own].dtype not in FLOATS or not specs[own].numel:
                raise InputError(f"tensor {own} is {specs[own]}, which a GGUF file cannot hold")
        return {names[name]: link for name, link in known.items() if name in names}

    def arrange(self, weights: Iterable[ModelWeight]) -> list[ModelWeight]:
        """Those that go into the file, in its order, and in the dtypes that it needs."""
        given, found = {weight.name: weight for weight in weights}, []
        for weight in map(given.__getitem__, self.links):
            if weight.name not in self.matrices:
                reason = (Role.ROUTER if len(weight.spec.shape) == 2 else Role.OTHER).value
                spec = Spec(weight.spec.shape, torch.float32)
                weight = replace(weight, spec=spec, format=None, parts={}, reason=reason)
            found.append(weight)
        return found

    def plan(self, weights: Iterable[ModelWeight], name: str, request: Request) -> Plan:
        """The mix `name`, but for what the request's patterns and `embeddings` say."""
        config, weights = self._config, self.arrange(weights)
        shared = config["num_attention_heads"] // config["num_key_value_heads"]
        sizes = config["num_hidden_layers"], shared, experts_of(config)
        mix = mixes.Mix(name, *sizes, config["tie_word_embeddings"], request.calibrated)
        if name == "MXFP4_MOE" and not mix.experts:
            raise InputError("mxfp4_moe is for a model with experts")
        chosen: dict[str, Format | None] = {}  # a pattern that names one expert decides for all
        for weight in weights:
            tensor = self.links[weight.name].name
            asked: list[Format | None] = [
                None for pattern in request.ignore if matches(pattern, weight)
            ]
            asked += [request.embeddings.format] if request.embeddings and weight.is_table else []
            asked += [own.format for pattern, own in request.layers if matches(pattern, weight)]
            chosen |= {tensor: asked[0]} if asked and tensor not in chosen else {}

        planned, narrow = [], 0
        for weight in weights:
            tensor, K = self.links[weight.name].name, weight.spec.shape[-1]
            format, reason = (
                chosen.get(tensor),
                "ignored" if tensor in chosen else "the format is dense",
            )
            if weight.name not in self.matrices:
                planned.append(weight)
                continue
            if tensor not in chosen and name not in mixes.DENSE:
                kind = mixes.fitted(usual := mix.type_of(tensor), K)
                format, reason = (
                    GGUF_FORMATS[kind]() if kind else None,
                    f"blocks of 32 do not divide K = {K}",
                )
                narrow += kind not in (usual, None)
            if format:
                with error_context(f"tensor {weight.name}"):
                    format.check(weight.spec)
                planned.append(
                    replace(weight, format=format, parts=format.specs(weight.spec), reason=None)
                )
            else:
                planned.append(replace(weight, reason=reason))
        note = f"256 does not divide the rows of {narrow} of the matrices, which get blocks of 32."
        notes = [note] * bool(narrow and not request.budget)
        return Plan(planned, notes=notes, warnings=idle_patterns(request, planned))

    def shard(self, weights: Sequence[StoredWeight], mix: str | None) -> Shard:
        """The file for what `arrange` gave. Without a `mix`, its label is the commonest type's."""
        records: dict[str, Record] = {}
        sizes = Counter[str]()
        for weight in weights:
            link, record = self.links[weight.name], _record(weight)
            sizes[record.type] += weight.spec.numel
            if link.expert is not None:
                record = record._replace(shape=(experts_of(self._config), *record.shape))
            if records.setdefault(link.name, record) != record:
                raise InputError(f"the experts of {link.name} differ in their shapes or types")
        records |= {name: Record("F32", tuple(table.shape)) for name, table in self._extras.items()}
        commonest = sizes.most_common(1)[0][0].replace("MXFP4", "MXFP4_MOE")
        label = (
            "ALL_F32"
            if commonest == "F32" and not mix
            else f"MOSTLY_{mixes.parse_mix(mix or commonest)}"
        )
        general = {
            "general.architecture": self._architecture,
            "general.file_type": int(import_gguf().LlamaFileType[label]),
            "general.quantization_version": 2,
            "general.quantized_by": f"weightpress {__version__}",
        }
        header = make_header(general | self._metadata, records)
        return Shard("", list(weights), partial(self._create, weights, *header))

    def _create(
        self,
        weights: Sequence[StoredWeight],
        header: bytes,
        records: dict[str, Record],
        size: int,
        draft: Path,
    ) -> dict[str, TensorLocation]:
        """Data that the draft already has is kept: another rank or an earlier run wrote it."""
        draft.touch()
        with draft.open("r+b") as file:
            file.write(header)
            file.truncate(size)
        for name, table in self._extras.items():
            TensorLocation(Spec.of(table), draft, records[name].offset).write(table)
        locations = {}
        for weight in weights:
            link, spec, (key,) = self.links[weight.name], _record(weight).stored, weight.stored
            offset = records[link.name].offset + (link.expert or 0) * spec.nbytes
            locations[key] = TensorLocation(
                spec, draft, offset, partial(_convert, link, spec.dtype)
            )
        return locations


def _record(weight: ModelWeight) -> Record:
    format = weight.format
    kind = format.block.name if isinstance(format, GgufFormat) else _FLOAT_TYPES[weight.spec.dtype]
    return Record(kind, weight.spec.shape)


def _convert(link: Link, dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    return link.converter(to_file=True)(tensor.to(dtype))
