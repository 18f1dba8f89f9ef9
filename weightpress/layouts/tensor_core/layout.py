"""The storage dtype and width of each element type, for `formats/` and `quant/`."""

from weightpress.quant import elements

ELEMENTS = {name: element.dtype for name, element in elements.ELEMENTS.items()}


def bits_of(element: str) -> int:
    return elements.ELEMENTS[element].bits
