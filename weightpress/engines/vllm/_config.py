"""The quantization method "weightpress"."""

from typing import TYPE_CHECKING, Any

import torch
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from weightpress.checkpoint.dialects.native import Native
from weightpress.engines.vllm import require_served
from weightpress.specs import FLOATS

if TYPE_CHECKING:
    from weightpress.engines.vllm._loading import VllmLoader


@register_quantization_config(Native.method)
class WeightpressConfig(QuantizationConfig):  # type: ignore[misc]
    """vLLM sends this to its workers, and each opens the checkpoint for itself."""

    def __init__(self) -> None:
        require_served()
        super().__init__()
        self.model, self.mapper = "", None
        self.revision: str | None = None
        self.loading: VllmLoader | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"loading": None}

    def get_name(self) -> str:
        return Native.method

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return list(FLOATS)

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "WeightpressConfig":
        return cls()

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Any, user_quant: str | None, *_: Any, **__: Any
    ) -> str | None:
        return Native.method if user_quant == Native.method else None

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        self.model, self.revision = model_name, revision

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.mapper = self.mapper or hf_to_vllm_mapper  # the outermost model's

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from weightpress.engines.vllm._loading import VllmLoader

        self.loading = self.loading or VllmLoader(self)
        return self.loading.method_for(layer, prefix)
