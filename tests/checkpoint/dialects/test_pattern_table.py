import random
import re

import pytest

import weightpress as wp
from tests.checkpoint.models import load, save
from weightpress.checkpoint.dialects import pattern_table
from weightpress.checkpoint.dialects.pattern_table import PatternTable

PIECES = [
    "a",
    "b",
    "ab",
    "1",
    "12",
    r"\.",
    ".",
    ".*",
    "b?",
    "a+",
    "(a|b1)",
    "|",
    r"\d",
    "$",
    "[ab]",
]


@pytest.mark.parametrize("anywhere", [False, True])
def test_the_first_match_is_the_one_that_re_finds(anywhere):
    rng, find = random.Random(0), re.search if anywhere else re.match
    for _ in range(20):
        patterns = ["".join(rng.choices(PIECES, k=5)) for _ in range(30)]
        patterns = ["(?i)AB12", *(pattern for pattern in patterns if not find(pattern, ""))]
        table = PatternTable([(p, n) for n, p in enumerate(patterns)], anywhere=anywhere)
        for name in ["ab12", *("".join(rng.choices("ab12.", k=6)) for _ in range(50))]:
            assert table.get(name) == next(
                (n for n, p in enumerate(patterns) if find(p, name)), None
            )


@pytest.mark.parametrize("form", [r"(.*\.)?layers\.{}\.up$", ".*layers.{}.up"])
def test_a_name_meets_few_of_many_patterns(form):
    table = PatternTable((form.format(n), n) for n in range(500))
    names = [f"model.layers.{n}.up" for n in range(500)]
    assert list(map(table.get, names)) == list(range(500))
    assert max(len(table._candidates(name)) for name in names) <= 6


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["int4", "gptq"])
@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (r"(.*.*)*(.)\1\2\2\d", "takes too long"),
        ("a{99999999999}", "not a regular expression"),
        ("(a{9999}){9999}", "repeats too often"),
        ("(" * 40 + "a" + ")+" * 40, "repeats too often"),
        ("(" * 5000, "not a regular expression"),
    ],
    ids=range(5),
)
def test_a_config_cannot_hang_its_reader(format, pattern, message, src, out, monkeypatch):
    monkeypatch.setattr(pattern_table, "_SECONDS", 0.05)
    wp.compress(src, out, format)
    tensors, config = load(out)
    if format == "gptq":
        config["quantization_config"]["dynamic"] = {pattern: {}}
    else:
        config["quantization_config"]["config_groups"]["group_0"]["targets"] += [f"re:{pattern}"]
    with pytest.raises(wp.WeightpressError, match=message):
        wp.inspect(save(out, tensors, config))
