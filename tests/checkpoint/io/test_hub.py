"""Models on the Hub, through the real client and a Hub that lives in this process."""

import hashlib
import json
import re
import sys

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

import weightpress as wp
from tests.checkpoint.models import Q, contents, llama, load, save
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
REPO = "some/model"


class Hub:
    def __init__(self, httpx):
        self.httpx, self.commits, self.refs = httpx, {}, {}
        self.gated, self.down, self.downloads, self.tokens = False, False, [], []

    def push(self, folder, ref="main"):
        self.refs[ref] = commit = hashlib.sha1(bytes(len(self.commits))).hexdigest()
        self.commits[commit] = {path.as_posix(): data for path, data in contents(folder).items()}
        return commit

    def refuse(self, status, code):
        return self.httpx.Response(status, headers={"X-Error-Code": code})

    def __call__(self, request):
        if f"/{REPO}" in request.url.path:
            self.tokens.append(request.headers.get("authorization"))
        if self.down:
            raise self.httpx.ConnectError("no route")
        route = rf"(?:/api/models)?/{REPO}(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        if not (match := re.fullmatch(route, request.url.path)):
            return self.refuse(401, "RepoNotFound")
        kind, revision, name = match.groups()
        commit = self.refs.get(revision or "main", revision)
        if (files := self.commits.get(commit)) is None:
            return self.refuse(404, "RevisionNotFound")
        if kind == "tree":
            rows = [{"type": "file", "path": f, "size": len(files[f]), "oid": "0"} for f in files]
            return self.httpx.Response(200, json=rows)
        if kind != "resolve":
            siblings = [{"rfilename": file} for file in files]
            return self.httpx.Response(200, json={"id": REPO, "sha": commit, "siblings": siblings})
        if self.gated:  # as on the Hub, anyone may still list the files
            return self.refuse(401, "GatedRepo")
        response = (
            self.send(request, name, files[name])
            if name in files
            else self.refuse(404, "EntryNotFound")
        )
        response.headers["X-Repo-Commit"] = commit
        return response

    def send(self, request, name, data):
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("range", "")):
            return self.httpx.Response(206, content=data[int(span[1]) : int(span[2]) + 1])
        if request.method == "GET":
            self.downloads.append(name)
        return self.httpx.Response(
            200, content=data, headers={"ETag": hashlib.sha1(data).hexdigest()}
        )


@pytest.fixture
def hub(monkeypatch, tmp_path):
    usual = huggingface_hub.get_session()
    hub = Hub(httpx := sys.modules[type(usual).__module__.partition(".")[0]])
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    huggingface_hub.set_client_factory(
        lambda: httpx.Client(transport=httpx.MockTransport(hub), event_hooks=usual.event_hooks)
    )
    yield hub
    huggingface_hub.set_client_factory(_http.default_client_factory)


def cache_as_transformers_does(*names):
    for name in names:
        path = huggingface_hub.hf_hub_download(REPO, name)
    return path.removesuffix(name)


def test_revisions_and_subfolders(hub, src, tmp_path, cli):
    tensors, config = load(src)
    first = hub.push(src, "v1")
    save(src / "small", inner := llama(inner=64)[0], config, shards=2)
    hub.push(save(src, newer := tensors | {Q: -tensors[Q]}, config))
    cases = [({}, newer), ({"revision": "v1"}, tensors), ({"revision": first}, tensors)]
    for number, (options, wanted) in enumerate([*cases, ({"subfolder": "small"}, inner)]):
        before = len(hub.downloads)
        shapes = {row.name: row.shape for row in wp.inspect(REPO, **options).tensors}
        assert shapes == {name: tensor.shape for name, tensor in wanted.items()}
        assert not any(name.endswith(".safetensors") for name in hub.downloads[before:])
        for hub.down in (False, True):
            wp.decompress(REPO, out := tmp_path / f"{number}{hub.down}", **options)
            assert_same(load(out)[0], wanted)
            assert (out / "tokenizer.json").exists()
        hub.down = False
    assert "has no revision v9" in cli("inspect", REPO, "--revision", "v9").err
    assert "has no subfolder big" in cli("inspect", REPO, "--subfolder", "big").err
    wp.decompress(tmp_path / "cache" / "models--some--model", tmp_path / "entry", revision="v1")
    assert_same(load(tmp_path / "entry")[0], tensors)
    pytest.importorskip("transformers")
    assert_same(wp.load_model(REPO, revision="v1", device="cpu").state_dict()[Q], tensors[Q])


def test_only_what_is_needed_is_downloaded_and_the_rest_is_named(hub, src, out):
    tensors, config = load(src)
    (src / "model.safetensors").rename(src / "part.safetensors")
    index = {"weight_map": dict.fromkeys(tensors, "part.safetensors")}
    (src / "mine.safetensors.index.json").write_text(json.dumps(index))
    config["transformers_weights"] = "mine.safetensors.index.json"
    (src / "config.json").write_text(json.dumps(config))
    for name in ("model.safetensors", "head.pt"):
        (src / name).write_text(name)
    hub.push(src)
    assert wp.verify(REPO, src).ok
    assert "head.pt" not in hub.downloads
    assert "Left out: model.safetensors" in " ".join(wp.compress(REPO, out, "int4").notes)
    assert (out / "head.pt").read_text() == "head.pt"
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize("trouble", ["offline", "down", "gated", "gated and updated"])
def test_a_cached_model_opens_without_the_hub(trouble, hub, src, out, monkeypatch):
    (src / "README.md").write_text("never downloaded")
    hub.push(src)
    tensors, config = load(src)
    cache_as_transformers_does("config.json", "model.safetensors", "tokenizer.json")
    if "updated" in trouble:
        hub.push(save(src, tensors | {Q: -tensors[Q]}, config))
    hub.down, hub.gated = trouble == "down", "gated" in trouble
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", trouble == "offline")
    assert len(wp.inspect(REPO).tensors) == len(tensors)
    warning = wp.decompress(REPO, out).warnings[0]
    assert ("in the cache" in warning, "README.md" in warning) == (True, hub.gated)
    assert_same(load(out)[0], tensors)
    assert load(out)[1] == config


@pytest.mark.parametrize("cached", [(), ("config.json",)])
def test_a_gated_model_is_called_gated(cached, hub, src, out, cli):
    hub.push(src)
    if cached:
        cache_as_transformers_does(*cached)
    hub.gated = True
    for run in (cli("inspect", REPO), cli("compress", REPO, out)):
        assert (run.code, "some/model is a gated model" in run.err) == (1, True), run.err
        assert "does not exist" not in run.err


def test_a_snapshot_without_its_config_is_no_bare_file(hub, src, out):
    hub.push(src)
    snapshot = cache_as_transformers_does("model.safetensors")
    hub.down = True
    for source in (REPO, snapshot):
        with pytest.raises(wp.WeightpressError, match=r"config\.json was never downloaded"):
            wp.compress(source, out, "int4")
    assert wp.inspect(snapshot + "model.safetensors").tensors

    hub.down = False
    (src / "config.json").unlink()
    hub.push(src)
    assert wp.verify(REPO, src).ok
    hub.down = True
    assert wp.verify(REPO, src).ok  # the cache knows by now that there is no config


def test_load_model_reaches_the_hub_as_it_is_told(hub, src, tmp_path):
    pytest.importorskip("transformers")
    hub.push(src)
    where = {"cache_dir": tmp_path / "own", "device": "cpu"}
    with pytest.raises(wp.WeightpressError, match="local_files_only"):
        wp.load_model(REPO, local_files_only=True, **where)
    assert not hub.tokens
    wp.load_model(REPO, token="hf_mine", **where)
    assert (set(hub.tokens), (tmp_path / "cache").exists()) == ({"Bearer hf_mine"}, False)
    hub.tokens.clear()
    wp.load_model(REPO, local_files_only=True, **where)
    assert not hub.tokens


def test_a_pipeline_on_the_hub(hub, tmp_path, out):
    from tests.engines.diffusers.pipelines import diffusers, dit, image, make, packed_counts

    make(dit).save_pretrained(src := tmp_path / "pipeline")
    (src / "vae" / "diffusion_pytorch_model.bin").write_bytes(b"never downloaded")
    hub.push(src)
    planned = wp.compress(REPO, out, "int8", dry_run=True)
    assert not any(name.endswith(".safetensors") for name in hub.downloads)
    assert wp.compress(REPO, out, "int8").nbytes == planned.nbytes
    assert not any(name.endswith(".bin") for name in hub.downloads)
    assert huggingface_hub.ModelCard.load(out / "README.md").data.base_model == REPO

    hub.push(out, "int8")
    expected = image(wp.load_model(out, device="cpu"))
    for load_it in (wp.load_model, diffusers.DiffusionPipeline.from_pretrained):
        pipeline = load_it(REPO, revision="int8").to("cpu")
        assert packed_counts(pipeline).keys() == {"transformer"}
        assert image(pipeline).allclose(expected, atol=1e-4)
    kind = diffusers.DiTTransformer2DModel
    model = kind.from_pretrained(REPO, revision="int8", subfolder="transformer")
    assert isinstance(model.transformer_blocks[0].attn1.to_q, wp.Linear)
