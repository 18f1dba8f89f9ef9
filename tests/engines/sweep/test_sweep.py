"""No loader may run our output wrongly, or refuse it unless `compress` has said so."""

import pytest

from tests.engines.sweep.check import check_architecture
from tests.engines.sweep.small_models import NotBuiltError, architectures

pytest.importorskip("compressed_tensors")
pytestmark = pytest.mark.filterwarnings("ignore")

PLAIN = ["packed", "runs", "packed", "runs", "runs"]
READS_WEIGHTS = ["packed", "runs*", "packed", "runs", "runs"]
OURS_ONLY = ["packed", "refuses", "packed", "refuses", "runs"]
SAMPLE = {
    "bert": PLAIN,  # a head tied under another name, with a tied bias
    "phimoe": PLAIN,  # a renamed router
    "mamba2": READS_WEIGHTS,  # infinity in its config
    "rwkv": READS_WEIGHTS,  # rescales weights in place as it runs
    "granitemoe": OURS_ONLY,  # renamed stacks
    "llama4_text": OURS_ONLY,  # transposed stacks, without the common interface
    "qwen3_vl_moe": OURS_ONLY,  # stacks whose orientation is told by their shape
    "dinov2": OURS_ONLY,  # a rule that splits a weight which this size of the model lacks
    "olmo": PLAIN,  # has no parameter left once its embedding is packed
    "jetmoe": ["partly decoded", "refuses", "partly decoded", "refuses", "runs"],
}


@pytest.mark.parametrize("kind", SAMPLE)
def test_a_varied_sample(kind, tmp_path):
    assert check_architecture(kind, tmp_path) == SAMPLE[kind]


@pytest.mark.full
@pytest.mark.parametrize("kind", [kind for kind in architectures() if kind not in SAMPLE])
def test_every_architecture(kind, tmp_path):
    try:
        cells = check_architecture(kind, tmp_path)
    except NotBuiltError as error:
        pytest.skip(str(error))
    assert not [cell for cell in cells if cell.startswith("FAULT")]
