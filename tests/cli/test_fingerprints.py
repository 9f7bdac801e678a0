"""A resumed command detects any edit of a local model, and reads a large file only once."""

import hashlib
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from s2fast.cli import main
from s2fast.cli.job import Job
from s2fast.cli.loading import fingerprints
from s2fast.cli.loading.fingerprints import compute_model_fingerprint, compute_model_sha256, compute_sha256
from s2fast.utils.atomic_io import write_json
from tests.support.commands import TINY_FLAGS, load_json, read_directory


@pytest.fixture
def file_digest(monkeypatch, tmp_path):
    """A spy on the function that reads a whole file. Every file counts as large."""
    monkeypatch.setenv("S2FAST_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(fingerprints, "MIN_CACHED_FILE_BYTES", 0)
    monkeypatch.setattr(hashlib, "file_digest", spy := mock.Mock(wraps=hashlib.file_digest))
    return spy


def write_file(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content)


def write_with_new_ctime(path, content):
    """Write `content` and restore the modification time, as `cp -p` can. Repeat that until the clock has advanced."""
    stat = path.stat()
    threshold_ns = max(stat.st_ctime_ns, path.lstat().st_mtime_ns)
    while path.stat().st_ctime_ns <= threshold_ns:
        path.write_bytes(content)
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def test_the_model_hash_covers_every_file_that_can_be_loaded():
    hashes = set()
    for name in ("merges.txt", "spiece.model", "chat_template.jinja", "templates/a.jinja"):
        for content in (b"a b", b"a c"):
            write_file(f"model/tokenizer/{name}", content)
            hashes.add(compute_model_sha256("model", "model", ["tokenizer"]))
    assert len(hashes) == 8
    for name in ("README.md", "tokenizer/.DS_Store", "tokenizer/.ipynb_checkpoints/a.json", "tokenizer/model.bin"):
        write_file(f"model/{name}", b"unused")
    assert compute_model_sha256("model", "model", ["tokenizer"]) in hashes


def test_weights_that_are_not_loaded_are_not_hashed(file_digest):
    def list_hashed_names(model_name):
        file_digest.reset_mock()
        compute_model_sha256(model_name, "model", ["transformer", "text_encoder"])
        return {Path(call.args[0].name).name for call in file_digest.call_args_list}

    write_file("model/transformer/diffusion_pytorch_model.safetensors", b"")
    write_file("model/transformer/diffusion_pytorch_model.fp16.safetensors", b"")
    write_file(f"model/text_encoder/{(shard_name := 'model.fp16-00001-of-00002.safetensors')}", b"")
    assert list_hashed_names("model") == {"diffusion_pytorch_model.safetensors"}
    write_file(index_name := "model/text_encoder/model.safetensors.index.json", b"{")
    assert shard_name not in list_hashed_names("model")
    write_json(Path(index_name), {"weight_map": {"a": shard_name}})
    write_file("checkpoint.safetensors", b"")
    expected = {"checkpoint.safetensors", "model.safetensors.index.json", shard_name}
    assert list_hashed_names("checkpoint.safetensors") == expected


def test_a_replaced_file_with_equal_timestamps_is_read_again(file_digest, monkeypatch):
    """A read-only image, such as SquashFS, can give all its files one fixed timestamp."""
    monkeypatch.setattr(fingerprints, "TIMESTAMP_RESOLUTION_SECONDS", 0)
    write_file(path := Path("weights"), b"old")
    stat = path.stat()
    monkeypatch.setattr(Path, "stat", lambda self, **options: stat if self == path else os.stat(self, **options))
    for content in (b"old", b"new"):
        path.write_bytes(content)
        assert compute_sha256(path) == hashlib.sha256(content).hexdigest()


def test_the_fingerprint_equals_that_of_release_0_7():
    write_file("model/model_index.json", b"{}")
    write_file("model/vae/a.safetensors", bytes(range(251)) * 10_000)
    write_file("model/vae/b.txt", b"unused")
    expected = "8fac0d1a6bbfda4a4a5c50b4712cc35be1711169181ce49bb28d1920a86eb8a5"
    assert compute_model_fingerprint("model", "model", ["vae"]) == expected


def test_a_large_file_is_read_again_only_if_it_is_recent_or_has_changed(file_digest, monkeypatch):
    write_file(path := Path("weights"), b"old")
    assert compute_sha256(path) == hashlib.sha256(b"old").hexdigest() and not Path("cache").exists()
    monkeypatch.setattr(fingerprints, "TIMESTAMP_RESOLUTION_SECONDS", 0)
    assert compute_sha256(path) == compute_sha256(path) == hashlib.sha256(b"old").hexdigest()
    assert file_digest.call_count == 2
    write_with_new_ctime(path, b"new")
    assert compute_sha256(path) == hashlib.sha256(b"new").hexdigest()


def test_a_file_in_the_hub_cache_is_read_only_after_an_edit(file_digest):
    write_file(f"blobs/{(blob_name := hashlib.sha256(b'old').hexdigest())}", b"old")
    (path := Path("model.safetensors")).symlink_to(f"blobs/{blob_name}")
    assert compute_sha256(path) == blob_name and not file_digest.called
    write_with_new_ctime(path, b"new")
    assert compute_sha256(path) == hashlib.sha256(b"new").hexdigest()


def test_generate_detects_an_edit_between_the_sampled_chunks(sd3, capsys, monkeypatch):
    monkeypatch.setattr(fingerprints, "SAMPLE_COUNT", 2)
    assert main(argv := ["generate", shutil.copytree(sd3, "model"), "--prompt", "a", *TINY_FLAGS]) == 0
    content = bytearray((path := Path("model/transformer/diffusion_pytorch_model.safetensors")).read_bytes())
    content[len(content) * 3 // 4] ^= 1
    path.write_bytes(content)
    assert main(argv) == 1 and "differs in model" in capsys.readouterr().err


def downgrade_record(path):
    """Rewrite the record or comparison at `path` as release 0.7.0 wrote it."""
    record = load_json(path)
    del record["model_sha256"]
    for result in (result for setting in record.get("settings", ()) for result in setting["results"]):
        del result["device"], result["versions"]
    write_json(path, record)


def test_results_of_release_0_7_resume_by_their_fingerprint(sd3, capsys):
    flags = ["--prompt", "a", *TINY_FLAGS]
    assert main(["generate", sd3, *flags]) == 0
    downgrade_record(Path("outputs/0001-a-seed0.json"))
    old_files = read_directory()
    assert main(["generate", shutil.copytree(sd3, "moved"), *flags]) == 0
    assert "Keeping 1" in capsys.readouterr().out and read_directory() == old_files
    write_json(path := Path("moved/vae/config.json"), load_json(path) | {"scaling_factor": 2})
    assert main(["generate", "moved", *flags]) == 1 and "differs in model" in capsys.readouterr().err


def test_published_and_unfinished_cells_of_release_0_7_are_reused(sd3, monkeypatch):
    argv = ["compare", sd3, "--prompt", "a", *TINY_FLAGS, "--s2-scale", "1"]
    assert main(argv) == 0 and main([*argv, "2", "3e38"]) == 1
    downgrade_record(Path("outputs/comparison.json"))
    downgrade_record(next(Path("outputs/unfinished").glob("*.json")))
    for path in [*Path("outputs/unfinished").glob("*.png"), *Path("outputs/unfinished").glob("*.json")]:
        path.rename(path.with_stem("0" * 24))
    old_images = {content for name, content in read_directory().items() if name.endswith(".png")}
    monkeypatch.setattr(Job, "load_pipeline", None)
    assert main([*argv, "2"]) == 0 and not Path("outputs/unfinished").exists()
    assert old_images == {content for name, content in read_directory().items() if name.endswith(".png")}
    assert load_json("outputs/comparison.json")["model_sha256"]
