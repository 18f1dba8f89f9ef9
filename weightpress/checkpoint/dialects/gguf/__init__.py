"""GGUF files, which the rest of weightpress sees as Hugging Face checkpoints.

reading         a file as a `Source`, with transformers' names, config and tokenizer
writing         the `Plan` of such a checkpoint as a file
tensors         the two sets of names, and the rows and values that differ between them
architectures   the config and llama.cpp's keys, in both directions; `rope` is a part of that
vocabulary      the tokenizer, likewise
mixes           the type that `q4_k_m` and the like give each tensor
"""

from weightpress.checkpoint.dialects.dialect import Dialect
from weightpress.checkpoint.io.source import Json, Source
from weightpress.checkpoint.stored_weight import StoredWeight, place
from weightpress.errors import InputError


class Gguf(Dialect):
    """`reading` lists the packed weights. No config.json speaks this dialect."""

    method = "gguf"

    def read(self, source: Source, config: Json) -> list[StoredWeight]:
        if not source.is_gguf:
            raise InputError("the quant_method gguf needs a .gguf file; name that file")
        return [*map(place, source.packed)]
