"""Content hashes, by which a resumed command detects a changed model or input file, and accepts a moved one."""

import hashlib
import json
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from tqdm import tqdm

from s2fast.cli.loading.model_files import list_weight_files
from s2fast.engines.disk_cache import load_or_build

# A fingerprint covers only about SAMPLE_COUNT evenly spaced chunks of SAMPLE_BYTES of a large file.
SAMPLE_COUNT, SAMPLE_BYTES = 256, 4096
MIN_CACHED_FILE_BYTES = 2**24
# A file can be written again within this time, the coarsest resolution of file systems, and keep its timestamps.
TIMESTAMP_RESOLUTION_SECONDS = 2
UNREAD_SUFFIXES = (".bin", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".onnx_data", ".pt", ".pth", ".pyc")
VARIANT_FILE_PATTERN = re.compile(r"(diffusion_pytorch_)?model(-\d+-of-\d+)?\.\w+(-\d+-of-\d+)?\.safetensors")


def compute_sha256(path: Path) -> str | None:
    """Return the hash of a file, or of the .safetensors file in a LoRA directory. Return None for a Hub name."""
    if not (path := next(path.glob("*.safetensors"), path)).is_file():
        return None
    return _get_hub_blob_name(path) or _compute_cached_sha256(path)


def compute_model_sha256(name: str, base: str, component_names: Iterable[str]) -> str | None:
    """Return a hash of the names and the full content of a local model's files, or None for a Hub model."""
    if not Path(name).exists():
        return None
    component_paths = [
        path
        for component_name in component_names
        for path in _list_component_files(Path(base, component_name))
        # A checkpoint replaces the weights of the transformer.
        if name == base or (component_name, path.suffix) != ("transformer", ".safetensors")
    ]
    paths = {"": Path(name)} | {
        path.relative_to(base).as_posix(): path for path in (Path(base, "model_index.json"), *component_paths)
    }
    with tqdm(paths.items(), "Hashing the model", unit="file", leave=False, disable=None, delay=1) as items:
        hashes = {key: compute_sha256(path) for key, path in items if path.is_file()}
    hub_base = None if Path(base).exists() else base
    return hashlib.sha256(json.dumps([hub_base, hashes], sort_keys=True).encode()).hexdigest()


def compute_model_fingerprint(name: str, base: str, component_names: Iterable[str]) -> str | None:
    """Return a hash of a local model's configuration and of samples of its weights, or None for a Hub model.

    It identifies the model in the records that lack the result of `compute_model_sha256`, so it must not change.
    """
    if not Path(name).exists():
        return None
    component_paths = [
        path
        for component_name in sorted(component_names)
        for path in sorted(Path(base, component_name).glob("*"))
        if path.suffix in (".json", ".safetensors")
    ]
    digest = hashlib.sha256(b"" if Path(base).exists() else base.encode())
    for path in filter(Path.is_file, (Path(name), Path(base, "model_index.json"), *component_paths)):
        digest.update(_read_samples(path))
    return digest.hexdigest()


def _list_component_files(directory: Path) -> Iterator[Path]:
    """Yield the paths under `directory`, except hidden ones, and weights in a format or variant that is not loaded."""
    weight_paths = list_weight_files(directory)
    for path in directory.rglob("*"):
        is_hidden = any(part.startswith(".") for part in path.relative_to(directory).parts)
        is_unread = path.suffix in UNREAD_SUFFIXES or VARIANT_FILE_PATTERN.fullmatch(path.name)
        if path in weight_paths or not (is_hidden or is_unread):
            yield path


def _read_samples(path: Path) -> bytes:
    """Return evenly spaced chunks of a file, followed by its size."""
    size, chunks = path.stat().st_size, []
    with path.open("rb") as file:
        for offset in range(0, size, max(SAMPLE_BYTES, size // SAMPLE_COUNT)):
            file.seek(offset)
            chunks.append(file.read(SAMPLE_BYTES))
    return b"".join(chunks) + b"%d" % size


def _get_hub_blob_name(path: Path) -> str | None:
    """Return the SHA-256 by which the Hub cache names the target of `path`, unless it changed after it was linked."""
    if not path.is_symlink() or (blob_path := path.readlink()).parent.name != "blobs":
        return None
    stat = path.stat()
    is_unchanged = max(stat.st_mtime_ns, stat.st_ctime_ns) <= path.lstat().st_mtime_ns
    return blob_path.name if is_unchanged and re.fullmatch(r"[0-9a-f]{64}", blob_path.name) else None


def _compute_cached_sha256(path: Path) -> str:
    """Return the hash of a file. That of a large file is cached on disk, by its path, timestamps and samples."""

    def hash_file() -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    stat = path.stat()
    timestamp_distance = min(abs(time.time() - timestamp) for timestamp in (stat.st_mtime, stat.st_ctime))
    if stat.st_size < MIN_CACHED_FILE_BYTES or timestamp_distance < TIMESTAMP_RESOLUTION_SECONDS:
        return hash_file().hex()
    # ctime also changes if a tool such as `cp -p` restores mtime. A read-only image can have constant timestamps.
    key = json.dumps(["sha256", str(path.resolve()), stat.st_mtime_ns, stat.st_ctime_ns])
    return load_or_build(key.encode() + _read_samples(path), hash_file, bytes.hex)
