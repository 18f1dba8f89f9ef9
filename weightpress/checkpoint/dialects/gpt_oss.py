"""gpt-oss's experts, `quant_method: "mxfp4"`. They are only read."""

import torch

from weightpress.checkpoint.dialects.dialect import Dialect, refuse_strays
from weightpress.checkpoint.dialects.settings import model_dtype
from weightpress.checkpoint.io.source import Json, Source
from weightpress.checkpoint.stored_weight import StoredWeight, place
from weightpress.errors import InputError, error_context
from weightpress.formats.microscaled import Mxfp4
from weightpress.planning.plan import ModelWeight
from weightpress.specs import Spec


class GptOssMxfp4(Dialect):
    method = "mxfp4"

    def read(self, source: Source, config: Json) -> list[StoredWeight]:
        """The file holds [experts, N, K / 32, 16] bytes, and the dense model [experts, K, N]."""
        weights, dtype = [], model_dtype(source.config, config)
        for key, blocks in source.specs.items():
            if key.endswith(("_blocks", ".blocks")):
                prefix = key.removesuffix("blocks")
                with error_context(f"tensor {key}"):
                    if (scales := source.specs.get(f"{prefix}scales")) is None:
                        raise InputError(f"missing tensor {prefix}scales")
                    if blocks.shape[3:] != (16,) or blocks.dtype != torch.uint8:
                        raise InputError(f"needs uint8 [experts, N, K / 32, 16], got {blocks}")
                experts, N, groups, _ = blocks.shape
                spec = Spec((experts, 32 * groups, N), dtype)
                parts = {"blocks": blocks, "scales": scales}
                weight = ModelWeight(prefix[:-1], spec, Mxfp4(), True, stacked=True, parts=parts)
                weights.append(place(weight, prefix))
        return refuse_strays(weights, source, self.method)
