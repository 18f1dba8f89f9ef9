"""`DataNormSparsifier`: keeps a block-norm pruning mask for each of a set of named tensors."""

import copy
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from weightpress.backends import Backend
from weightpress.bits import as_integers, same_bits
from weightpress.errors import InputError, error_context
from weightpress.prune._errors import InputAssertionError
from weightpress.prune._masks import NORMS, block_norm_mask, require_block

Data = torch.Tensor | torch.nn.Embedding | torch.nn.EmbeddingBag

_EMBEDDINGS = (torch.nn.Embedding, torch.nn.EmbeddingBag)


def _masked_key(name: str) -> str:
    """The key under which torch's state dicts hold data whose mask has not been squashed."""
    return f"parametrizations.{name}.original"


def _version(tensor: torch.Tensor) -> tuple[int, int]:
    """A count of the writes to a tensor, and a checksum.

    torch counts neither a write through `.data` nor the step of a fused optimizer.
    """
    checksum = int(as_integers(tensor.detach()).sum())
    return 0 if tensor.is_inference() else tensor._version, checksum


class DataNormSparsifier:
    """Zeroes the `zeros_per_block` smallest elements of the blocks whose mean norm is lowest.

    `sparsity_level` is the fraction of blocks that are pruned. The data is held by reference, and
    only `squash_mask` writes to it.
    """

    def __init__(
        self,
        data_list: Iterable[tuple[str, Data]] | None = None,
        sparsity_level: float = 0.5,
        sparse_block_shape: Sequence[int] = (1, 4),
        zeros_per_block: int | None = None,
        norm: str = "L1",
        *,
        backend: Backend = "auto",
    ) -> None:
        if norm not in NORMS:
            raise InputAssertionError(f"norm must be 'L1' or 'L2', got {norm!r}")
        height, width = require_block(sparse_block_shape)
        self.norm, self.backend, self.enable_mask_update = norm, backend, True
        self.defaults: dict[str, Any] = {
            "sparsity_level": sparsity_level,
            "sparse_block_shape": sparse_block_shape,
            "zeros_per_block": height * width if zeros_per_block is None else zeros_per_block,
        }
        self.data_groups: dict[str, dict[str, Any]] = {}
        self.state: dict[str, dict[str, torch.Tensor]] = {}
        self._data: dict[str, torch.Tensor] = {}
        self._squashed: set[str] = set()
        # The caller's tensors that differed from the data loaded for them, with their `_version`.
        # The loaded data stands in until the caller writes to its own, as by loading the model.
        self._awaited: dict[str, tuple[torch.Tensor, tuple[int, int]]] = {}
        for name, data in data_list or ():
            self.add_data(name, data)

    def add_data(
        self, name: str, data: Data, reuse_mask: bool = True, **config: Any
    ) -> torch.Tensor:
        """Track `data`, with `config` over the defaults, and return it masked."""
        if type(data) not in (torch.Tensor, torch.nn.Parameter, *_EMBEDDINGS):
            raise InputAssertionError(
                "data must be a Tensor, Parameter, Embedding or EmbeddingBag, "
                f"got {type(data).__name__}"
            )
        if not isinstance(name, str) or not name or "." in name:
            raise InputError(f"name must be a non-empty string without a dot, got {name!r}")
        if "parametrization" in config:
            raise InputError("a custom parametrization is not supported: data is masked by product")
        weight = data if isinstance(data, torch.Tensor) else data.weight
        mask = config["mask"] if "mask" in config else torch.ones_like(weight)
        if name in self._data and reuse_mask:
            mask = self.get_mask(name)
        if not isinstance(mask, torch.Tensor) or mask.shape != weight.shape:
            raise InputAssertionError(
                f"the mask of {name} must have the data's shape, {list(weight.shape)}, "
                f"got {list(mask.shape) if isinstance(mask, torch.Tensor) else mask!r}"
            )
        if name in self._data:
            warnings.warn(f"Replacing existing data of the same name, {name}.", stacklevel=2)

        self.data_groups[name] = copy.deepcopy(self.data_groups.get(name, self.defaults)) | config
        self.state[name], self._data[name] = {"mask": mask}, weight
        self._squashed.discard(name)
        self._awaited.pop(name, None)
        return self.get_data(name, return_original=False)

    def get_mask(self, name: str) -> torch.Tensor:
        """The live mask, in which 1 keeps an element."""
        self._require_known(name)
        return self.state[name]["mask"]

    def get_data(self, name: str, return_original: bool = True) -> torch.Tensor:
        """The unmasked data, or else `mask * data`."""
        self._take_if_written(name)
        if return_original:
            self._require_masked(name)
        elif name not in self._squashed:
            return self.get_mask(name) * self._data[name]
        return self._data[name]

    def step(self) -> None:
        """Recompute every mask from the unmasked data."""
        if self.enable_mask_update:
            with torch.no_grad():
                for name, config in self.data_groups.items():
                    self.update_mask(name, self.get_data(name), **config)

    def update_mask(
        self,
        name: str,
        data: torch.Tensor,
        sparsity_level: float,
        sparse_block_shape: Sequence[int],
        zeros_per_block: int,
        **_: Any,
    ) -> None:
        """Recompute one mask in place: the tensor object stays the same, and becomes int8."""
        mask = self.get_mask(name)
        with error_context(f"data {name}"):
            mask.data = block_norm_mask(
                data, sparsity_level, sparse_block_shape, zeros_per_block, self.norm, self.backend
            )

    def squash_mask(
        self, *, leave_parametrized: bool = True, names: Iterable[str] | None = None
    ) -> None:
        """Stop masking. With `leave_parametrized`, first write `mask * data` into the data."""
        chosen = list(dict.fromkeys(self.data_groups if names is None else names))
        for name in chosen:
            self._require_masked(name)
        for name in chosen:
            self._take_if_written(name)
            if leave_parametrized:
                with torch.no_grad():
                    self._data[name].mul_(self.get_mask(name))
                    if name in self._awaited:
                        self._awaited[name][0].mul_(self.get_mask(name))
            self._squashed.add(name)
            self._awaited.pop(name, None)

    def state_dict(self) -> dict[str, Any]:
        """Masks, settings and data, as torch lays them out. `norm` and `defaults` are left out."""
        for name in self._data:
            self._take_if_written(name)
        masks = {name: s | {"mask": s["mask"].to_sparse()} for name, s in self.state.items()}
        container = {
            name if name in self._squashed else _masked_key(name): data.detach()
            for name, data in self._data.items()
        }
        return {"state": masks, "data_groups": self.data_groups, "_container": container}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Load masks, settings and data. `strict` drops entries that `state_dict` lacks.

        A tensor that is already tracked under its name stays tracked, and is not written to.
        """
        if missing := {"state", "data_groups", "_container"} - state_dict.keys():
            raise InputError(f"the state dict has no {min(missing)!r}")
        container, groups = state_dict["_container"], copy.deepcopy(state_dict["data_groups"])
        data, states, awaited = {}, {}, {}
        for name, state in state_dict["state"].items():
            tensor = container.get(_masked_key(name), container.get(name))
            if tensor is None or name not in groups or "mask" not in state:
                raise InputError(f"the state dict lacks the data, settings or mask of {name}")
            mask = state["mask"].to_dense()
            if mask.squeeze().shape != tensor.squeeze().shape:  # torch's masks are squeezed
                raise InputError(
                    f"the mask of {name} is {list(mask.shape)}, but its data {list(tensor.shape)}"
                )
            own = self._awaited[name][0] if name in self._awaited else self._data.get(name)
            if own is None or own.shape != tensor.shape:
                data[name] = tensor.detach().clone()
            elif same_bits(own.detach(), tensor.detach()):
                data[name] = own
            else:
                data[name] = tensor.detach().to(own.device, copy=True)
                awaited[name] = own, _version(own)
            mask = mask.reshape(tensor.shape).to(data[name].device, copy=True)
            states[name] = state | {"mask": mask}

        if strict:
            self.data_groups, self.state, self._data, self._squashed = {}, {}, {}, set()
        self.data_groups |= {name: groups[name] for name in data}
        self.state |= states
        self._data |= data
        others = self._data.keys() - data.keys()
        self._awaited = {k: v for k, v in self._awaited.items() if k in others} | awaited
        self._squashed -= data.keys()
        self._squashed |= {name for name in data if _masked_key(name) not in container}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.data_groups})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_awaited": {}} | state)

    def _take_if_written(self, name: str) -> None:
        if name in self._awaited and _version(self._awaited[name][0]) != self._awaited[name][1]:
            self._data[name] = self._awaited.pop(name)[0]

    def _require_known(self, name: str) -> None:
        if name not in self._data:
            raise InputError(f"no data is named {name!r}; there are {list(self._data)}")

    def _require_masked(self, name: str) -> None:
        self._require_known(name)
        if name in self._squashed:
            raise InputError(f"the mask of {name} has been squashed; add the data again")
