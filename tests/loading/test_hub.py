"""Downloads, from a stand-in for the hub that fills a real cache folder."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import errors
from huggingface_hub.utils import filter_repo_objects

from folders import ROOT, SMOL
from prompt_lookup.loading.hub import locate

RESPONSE = SimpleNamespace(headers={}, request=None)


@pytest.fixture
def snapshot(tmp_path, monkeypatch, copy):
    """Where the repo owner/name, which holds the files of `copy`, is cached."""
    repo = tmp_path / "hub" / "models--owner--name"
    folder = repo / "snapshots" / ("a" * 40)

    def download(name, allow_patterns, ignore_patterns=None, **_):
        for made in (folder, repo / "refs"):
            made.mkdir(parents=True, exist_ok=True)
        (repo / "refs" / "main").write_text(folder.name)
        names = [str(path.relative_to(copy)) for path in copy.rglob("*") if path.is_file()]
        patterns = {"allow_patterns": allow_patterns, "ignore_patterns": ignore_patterns}
        for name in filter_repo_objects(names, **patterns):
            shutil.copy(copy / name, folder / name.replace("/", "--"))
        return folder

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repo.parent))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return folder


def test_one_copy_of_the_weights_is_downloaded_and_then_needs_no_network(
    monkeypatch, copy, snapshot
):
    (copy / "consolidated.safetensors").write_text("the same weights again")
    (copy / "model_variants").mkdir()
    (copy / "model_variants" / "fp8.safetensors").write_text("and again")
    assert [p.name for p in locate("owner/name").glob("*.safetensors")] == ["model.safetensors"]
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    assert locate("owner/name") == snapshot


@pytest.mark.parametrize("name", ["tokenizer.model", "generation_config.json", "model.safetensors"])
def test_a_snapshot_that_lacks_a_file_is_repaired(snapshot, name):
    (locate("owner/name") / name).unlink()
    assert (locate("owner/name") / name).exists()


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

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    assert cause in refused("main", "--model", "owner/name", "--prompt", "Hi")
    assert "not found" in refused("main", "--model", "./absent", "--prompt", "Hi")
    assert "not a valid repo id" in refused("main", "--model", "owner/a--b", "--prompt", "Hi")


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
