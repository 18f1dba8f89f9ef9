"""The shapes that are measured, and the speed that each kernel aims at."""

from weightpress.formats.base import Format
from weightpress.formats.gguf import GgufFormat
from weightpress.formats.microscaled import Microscaled
from weightpress.formats.stacked import Stacked

# The targets are set for the first shape.
SHAPES = [(8192, 28672), (4096, 4096), (14336, 4096), (4096, 14336)]

_FIXED_SIZE = {"encode": 0.88, "decode": 0.90}
_SHARES = {name: {"encode": 0.55, "decode": 0.80} for name in ("bitmask", "csr")}
_SHARES |= {"nf4": {"encode": 0.75, "decode": 0.88}, "lossless": {"encode": 0.55, "decode": 0.88}}
# A search aims at 100 times one core of llama.cpp, which takes 0.04 s or more a million weights.
# That is this share of 3.0 TB/s, for a search that moves 2.8 bytes a weight.
_SEARCH_SHARE = 2.8e6 / (0.04 / 100) / 3.0e12


def target_share(format: Format, operation: str) -> float | None:
    """The aim, as a share of a copy's bandwidth, counting each input and output byte once."""
    if isinstance(format, Stacked):
        return None  # two formats in turn, with dense codes in between
    if isinstance(format, GgufFormat) and operation == "encode":
        return _SEARCH_SHARE if format.searches else 0.80
    if isinstance(format, GgufFormat):
        return 0.88
    if operation == "encode" and (
        format.options.get("strategy") == "tensor" or format.name == "nvfp4"
    ):
        return 0.50  # the weight must be read twice
    return _SHARES.get(format.name, _FIXED_SIZE)[operation]


# The matmul's aims, as speed-ups over dense cuBLAS at these M.
TOKENS = (1, 16, 128, 2048)
HOST_TIME = 1.5  # of an eager call, over that of `F.linear`
EXPERTS_SHARE = 0.85  # of `_SPEED_UPS`, for experts against `torch._grouped_mm` at up to 16 tokens
_SPEED_UPS = {
    ("int4", False): (3.2, 3.1, 1.5, 0.9),
    ("int4", True): (3.2, 3.1, 2.4, 1.5),
    ("2 or 3 bits", False): (3.6, 3.4, 1.5, 0.85),
    ("5 or 6 bits", False): (2.2, 2.1, 1.4, 0.85),
    ("Q4", False): (2.8, 2.6, 1.4, 0.85),
    ("Q5_K or Q6_K", False): (2.0, 1.9, 1.3, 0.85),
    ("8 bits", False): (1.8, 1.8, 1.5, 0.9),
    ("8 bits", True): (1.8, 1.8, 1.6, 1.6),
    ("nf4", False): (2.5, 2.4, 1.3, 0.85),
    ("sparse24+int4", False): (4.0, 3.6, 1.5, 0.85),
    ("lossless", False): (1.2, 1.2, 1.05, 0.8),
    ("sparse24", False): (1.6, 1.55, 1.3, 0.85),
    ("bitmask", False): (1.35, 1.3, 0.95, 0.8),
    ("csr", False): (2.2, 2.0, 1.0, 0.8),
}
_KINDS = {2: "2 or 3 bits", 3: "2 or 3 bits", 4: "int4", 5: "5 or 6 bits", 6: "5 or 6 bits"}
_KINDS |= {7: "8 bits", 8: "8 bits"}
_GGUF_KINDS = {"q4_0": "Q4", "q4_k": "Q4", "q5_k": "Q5_K or Q6_K", "q6_k": "Q5_K or Q6_K"}
_GGUF_KINDS |= {"iq4_nl": "nf4", "iq4_xs": "nf4"}


def target_speed_up(format: Format, activations: str | None, M: int) -> float | None:
    kind = _KINDS.get(getattr(format, "bits", 0), _GGUF_KINDS.get(format.name, format.name))
    aims = _SPEED_UPS.get((kind, activations is not None))
    return aims[TOKENS.index(M)] if aims and M in TOKENS else None


def activation_kinds(format: Format) -> list[str | None]:
    """The kinds of activations that a format's matmul is measured with. None is 16-bit."""
    if isinstance(format, Stacked):
        return activation_kinds(format.quantizer)
    if format.name == "fp8":
        return [None, "fp8-block" if format.options["strategy"] == "block" else "fp8"]
    bits = 0 if isinstance(format, Microscaled) else getattr(format, "bits", 0)
    return [None, "int8", "fp8"] if bits == 4 else [None, "int8"] if bits == 8 else [None]
