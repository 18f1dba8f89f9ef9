"""Every format, by name. Tests, benchmarks and the command line find them here."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from weightpress.errors import InputError
from weightpress.formats.awq import Awq
from weightpress.formats.base import Format
from weightpress.formats.bitmask import Bitmask
from weightpress.formats.csr import Csr
from weightpress.formats.fp8 import Fp8
from weightpress.formats.gguf import GGUF_FORMATS
from weightpress.formats.gptq import Gptq
from weightpress.formats.int8_plain import Int8Plain
from weightpress.formats.int_packed import WIDTHS
from weightpress.formats.lossless import Lossless
from weightpress.formats.microscaled import Mxfp4, Mxfp8, Nvfp4
from weightpress.formats.nf4 import Nf4
from weightpress.formats.paddle import PaddleInt4, PaddleInt8, PaddleW4A8, PaddleW4AFp8
from weightpress.formats.rowwise import Rowwise
from weightpress.formats.sparse24 import Sparse24
from weightpress.formats.sparse24_int4 import Sparse24Int4
from weightpress.formats.stacked import BitmaskFp8, BitmaskInt8, Sparse24Fp8, Sparse24Int8

_CLASSES: list[type[Format]] = [
    *(Bitmask, Sparse24, Csr, Rowwise),
    *WIDTHS.values(),
    *(Int8Plain, Fp8, Mxfp4, Mxfp8, Nvfp4, Nf4, Gptq, Awq),
    *(PaddleInt8, PaddleInt4, PaddleW4A8, PaddleW4AFp8),
    *(BitmaskInt8, BitmaskFp8, Sparse24Int8, Sparse24Fp8, Sparse24Int4),
    Lossless,
    *GGUF_FORMATS.values(),
]
FORMATS = {cls.name: cls for cls in _CLASSES}


def list_formats() -> list[str]:
    """The names that `encode`, `from_tensors` and `compress` accept."""
    return list(FORMATS)


def make_format(name: str, options: Mapping[str, Any]) -> Format:
    """The format of this name with these options, the rest at their defaults."""
    if not isinstance(name, str) or name not in FORMATS:
        raise InputError(f"unknown format {name!r}; choose from {', '.join(FORMATS)}")
    known = [field.name for field in dataclasses.fields(FORMATS[name])]
    for option in options:
        if option not in known:
            offer = f"its options are {', '.join(known)}" if known else "it has none"
            raise InputError(f"unknown option {option!r} for {name}; {offer}")
    return FORMATS[name](**options)


def all_variants() -> list[Format]:
    """Each format under each of the option sets that reach its kernels."""
    return [cls(**options) for cls in FORMATS.values() for options in cls.variants]
