"""Downloads by the hub's real client, from a stand-in for the hub on loopback."""

import hashlib
import json
import os
import signal
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread
from types import SimpleNamespace

import huggingface_hub
import mlx.core as mx
import pytest
from huggingface_hub import constants, errors

from folders import ROOT, SMOL
from prompt_lookup import InputError
from prompt_lookup.loading.hub import locate

RESPONSE = SimpleNamespace(headers={}, request=None)
REPO = "owner/name"


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, name = self.server, self.path.rpartition("/")[2]
        hub.asked.append(self.path)
        if "/resolve/" in self.path:
            body = (hub.folder / name).read_bytes()
        else:
            files = (x.relative_to(hub.folder) for x in hub.folder.rglob("*") if x.is_file())
            listing = {"id": REPO, "siblings": [{"rfilename": str(x)} for x in files]}
            body = json.dumps(listing | hub.facts).encode()
        self.send_response(403 if name in hub.broken else 200)
        self.send_header("X-Repo-Commit", hub.commit)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        body = self.do_HEAD()
        if self.server.stalls and self.path.endswith(".safetensors"):
            self.server.stalled.set()
            self.server.released.wait(60)
        else:
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch, copy):
    """Serves the files of `copy` as the repo, into an empty cache."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    vars(server).update(folder=copy, commit="a" * 40, asked=[], broken=set(), facts={})
    vars(server).update(stalls=False, stalled=Event(), released=Event())
    Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    for name, value in {"HF_ENDPOINT": url, "HF_HUB_CACHE": tmp_path / "link"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    (tmp_path / "hub").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "hub")
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "link"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub, "model_info", huggingface_hub.HfApi(url).model_info)
    yield server
    server.released.set()
    server.shutdown()
    server.server_close()


def offline(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        return locate(REPO)


def test_one_copy_of_the_weights_is_downloaded_and_then_needs_no_network(hub, copy):
    (copy / "consolidated.safetensors").write_text("the same weights again")
    (copy / "model_variants").mkdir()
    (copy / "model_variants" / "fp8.safetensors").write_text("and again")
    folder = locate(REPO)
    assert [path.name for path in folder.rglob("*.safetensors")] == ["model.safetensors"]
    hub.asked.clear()
    assert locate(REPO) == folder and not hub.asked


@pytest.mark.parametrize("name", ["tokenizer.model", "generation_config.json", "model.safetensors"])
def test_a_copy_that_lacks_a_file_is_refused_offline_and_repaired_online(hub, monkeypatch, name):
    (locate(REPO) / name).unlink()
    with pytest.raises(InputError, match="cannot download"):
        offline(monkeypatch)
    assert (locate(REPO) / name).exists()


@pytest.mark.parametrize("names", ["model-0000{}-of-00002", "weights.0{}"])
def test_an_interrupted_download_finishes_without_an_index(hub, copy, names):
    weights = list(mx.load(str(copy / "model.safetensors")).items())
    for i in (1, 2):
        mx.save_safetensors(str(copy / names.format(i)), dict(weights[i - 1 :: 2]))
    (copy / "model.safetensors").unlink()
    hub.broken = {f"{names.format(2)}.safetensors"}
    with pytest.raises(InputError):
        locate(REPO)
    hub.broken = set()
    assert len(list(locate(REPO).glob("*.safetensors"))) == 2


def test_an_offline_run_on_another_tool_s_copy_hides_no_file(hub, monkeypatch, caplog):
    for name in ("config.json", "model.safetensors", "tokenizer.model"):
        huggingface_hub.hf_hub_download(REPO, name)
    assert not (offline(monkeypatch) / "generation_config.json").exists()
    assert "may lack some settings" in caplog.text
    assert (locate(REPO) / "generation_config.json").exists()


def test_a_complete_copy_is_used_offline_after_main_has_moved(hub, monkeypatch):
    folder = locate(REPO)
    hub.commit = "b" * 40
    huggingface_hub.hf_hub_download(REPO, "config.json")
    assert offline(monkeypatch) == folder


def test_fp8_weights_are_refused_before_they_are_downloaded(hub):
    hub.facts = {"safetensors": {"parameters": {"F8_E4M3": 9}, "total": 9}}
    with pytest.raises(InputError, match="FP8"):
        locate(REPO)
    assert not [path for path in hub.asked if path.endswith(".safetensors")]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_download(hub, signals, number):
    hub.stalls = True
    command = [sys.executable, "main.py", "--model", REPO, "--prompt", "Hi", "--quiet"]
    slow = os.environ | {"HF_HUB_DOWNLOAD_TIMEOUT": "600"}
    with subprocess.Popen(command, cwd=ROOT, env=slow) as child:
        assert hub.stalled.wait(60)
        child.send_signal(number)
        assert child.wait(30) == 128 + number


@pytest.mark.parametrize(
    "error, cause",
    [
        (errors.GatedRepoError("403", response=RESPONSE), "gated"),
        (errors.RepositoryNotFoundError("404", response=RESPONSE), "not found"),
        (ConnectionError("no route\nmore"), "network"),
        (PermissionError(13, "Permission denied"), "cache folder"),
    ],
)
def test_a_model_that_cannot_be_fetched_is_refused(refused, monkeypatch, error, cause):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, "model_info", fail)
    assert cause in refused("main", "--model", "owner/name", "--prompt", "Hi")


@pytest.mark.parametrize(
    "name, cause", [("owner/a--b", "valid repo id"), ("./absent", "not found")]
)
def test_a_name_that_is_neither_a_folder_nor_a_repo_is_refused(refused, name, cause):
    assert cause in refused("main", "--model", name, "--prompt", "Hi")


@pytest.mark.slow
def test_a_download_without_progress_bars_is_silent(tmp_path):
    code = f"from prompt_lookup.loading.hub import locate; locate({SMOL!r}, weights=False)"
    settings = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    command = [sys.executable, "-W", "error::UserWarning", "-c", code]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | settings, capture_output=True)
    assert done.returncode == 0 and b"progress" not in done.stderr
    assert list(tmp_path.rglob("tokenizer.json"))


def test_a_cached_repo_is_found_where_the_hub_put_it_without_importing_its_client(smol):
    code = (
        f"import sys; from prompt_lookup.loading.hub import locate; print(locate({SMOL!r}));"
        "assert 'huggingface_hub.file_download' not in sys.modules"
    )
    found = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip()
    assert found + "/config.json" == huggingface_hub.try_to_load_from_cache(SMOL, "config.json")
