"""Matches module names against a config's regular expressions, in bounded time.

A config comes from a stranger, and may list a pattern for each of thousands of layers.
"""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from re import _parser  # type: ignore[attr-defined]
from typing import Any, Generic, TypeVar

import regex

from weightpress.errors import InputError

T = TypeVar("T")

# The time that matching may take: an allowance, and a little more for each attempt.
_SECONDS, _SECONDS_PER_ATTEMPT = 1.0, 1e-4
_MAX_REPEATED = 10_000  # the elements that unrolling its repeats may add to a pattern
_FEW = 16  # trying so many patterns in turn is quicker than looking them up


class PatternTable(Generic[T]):
    """Patterns with a value each. The first that matches a name decides."""

    def __init__(self, entries: Iterable[tuple[str, T]], *, anywhere: bool = False) -> None:
        """Patterns match at the start of a name, as in `re.match`, unless `anywhere` is set."""
        self._entries, literals = [], []
        for pattern, value in entries:
            compiled, needed = _compile(pattern)
            self._entries.append((pattern, compiled.search if anywhere else compiled.match, value))
            literals.append(needed)
        # Each pattern is filed under the rarest text that a name must contain to match it.
        counts = Counter(text for needed in literals for text in needed)
        self._index: dict[str, list[int]] = defaultdict(list)
        for number, needed in enumerate(literals):
            self._index[min(needed, key=lambda t: (counts[t], -len(t)), default="")].append(number)
        self._lengths = set(map(len, self._index))
        self._seconds = _SECONDS

    def get(self, name: str) -> T | None:
        for number in self._candidates(name):
            pattern, match, value = self._entries[number]
            start, self._seconds = time.process_time(), self._seconds + _SECONDS_PER_ATTEMPT
            try:
                found = match(name, timeout=max(self._seconds, _SECONDS_PER_ATTEMPT))
            except TimeoutError:
                raise InputError(f"the pattern {pattern} takes too long to match") from None
            self._seconds -= time.process_time() - start
            if found:
                return value
        return None

    def _candidates(self, name: str) -> Iterable[int]:
        if len(self._entries) <= _FEW:
            return range(len(self._entries))
        pieces = {name[i : i + n] for n in self._lengths for i in range(len(name) - n + 1)}
        return sorted(
            number for text in pieces & self._index.keys() for number in self._index[text]
        )


def _compile(pattern: str) -> tuple[Any, list[str]]:
    """The compiled pattern, and the runs of plain text that every match contains."""
    try:
        tree = _parser.parse(pattern)
        if _unrolled_size(tree) > len(pattern) + _MAX_REPEATED:  # `regex` would run out of memory
            raise OverflowError("it repeats too often")
        compiled = regex.compile(pattern, cache_pattern=False)
    except (re.error, regex.error, OverflowError, RecursionError, ValueError) as error:
        raise InputError(f"{pattern} is not a regular expression: {error}") from None
    if tree.state.flags & re.IGNORECASE:
        return compiled, []
    runs = groupby(tree, lambda node: node[0] is _parser.LITERAL)
    return compiled, ["".join(chr(code) for _, code in run) for plain, run in runs if plain]


def _unrolled_size(tree: Any) -> int:
    """The elements of a parsed pattern, once each repeat is written out as often as it must."""
    size = 0
    for kind, arguments in tree:
        times = arguments[0] + 1 if str(kind).endswith("_REPEAT") else 1
        size += times * max(sum(map(_unrolled_size, _subpatterns(arguments))), 1)
    return size


def _subpatterns(value: Any) -> Iterator[Any]:
    if isinstance(value, _parser.SubPattern):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _subpatterns(item)
