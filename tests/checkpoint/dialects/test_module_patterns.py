"""A config's patterns must match the modules that they stand for, and no others."""

import re

import torch

from weightpress.checkpoint.dialects.compressed_tensors import config_groups
from weightpress.formats.registry import make_format
from weightpress.planning.plan import ModelWeight
from weightpress.specs import Spec

FORMATS = {
    "proj": None,
    "block.proj": "int4",
    "tower.block.proj": "int8",
    "block.mlp.proj_out": "int4",
    "tower.block.mlp.proj_out": None,
}


def matched(patterns, names):
    regexes = [pattern[3:] for pattern in patterns if pattern.startswith("re:")]
    return {name for name in names if any(re.match(regex, name) for regex in regexes)}


def test_a_name_that_ends_another_matches_only_itself():
    weights = [
        ModelWeight(
            f"{name}.weight", Spec((8, 128), torch.bfloat16), kind and make_format(kind, {})
        )
        for name, kind in FORMATS.items()
    ]
    config = config_groups.write_groups(weights, {"architectures": ["SomeModel"]}, None)
    groups = [group["targets"] for group in config["config_groups"].values()]
    for prefix in ("", "model."):
        kinds = {prefix + name: kind for name, kind in FORMATS.items()}
        dense = {name for name, kind in kinds.items() if not kind}
        assert matched(config["ignore"], [*kinds, "proj_out"]) == dense | {"proj_out"}
        for targets, wanted in zip(groups, ("int4", "int8"), strict=True):
            found = matched(targets, kinds.keys() - dense)
            assert found == {name for name, kind in kinds.items() if kind == wanted}
