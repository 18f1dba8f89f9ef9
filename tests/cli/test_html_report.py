"""The web page of `compress --report`."""

from html.parser import HTMLParser

import pytest

from tests.checkpoint.models import DOWN, Q, contents, llama, save

pytestmark = pytest.mark.filterwarnings("ignore:(Stock|vLLM|transformers m)")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def test_the_report(tmp_path, out, cli):
    tensors, config = llama()
    tensors['<script src="x">\x1b.weight'] = tensors[Q] ** 3
    src, path = save(tmp_path / "src", tensors, config), out / "report.html"
    before = contents(src)
    assert cli("compress", src, out, "--report", path, "--ignore", "down").code == 0
    page = Page(path)
    assert page.tags.count("rect") == 13
    assert not {"script", "link", "img"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    worst = page.text.partition("The worst layers")[2]
    assert worst.index(r'<script src="x">\x1b.weight') < worst.index("_proj")
    assert all(
        word in worst.partition("stayed dense")[2] for word in (DOWN, "ignored", "embedding")
    )
    assert contents(src) == before
    for flags, word in [(["--dry-run"], "no errors"), (["--format", "lossless"], "None: every")]:
        cli("compress", src, tmp_path / "other", "--report", path, *flags)
        assert word in Page(path).text
