"""Locates the files that `from_pretrained` reads, without network access."""

from contextlib import suppress
from pathlib import Path

from s2fast.utils.atomic_io import read_json


def find_local_file(source: str, name: str) -> Path | None:
    """Return the file `name` of the directory or Hub name `source`, or None if it is not on disk."""
    from huggingface_hub import try_to_load_from_cache

    path = str(Path(source, name)) if Path(source).is_dir() else try_to_load_from_cache(source, name)
    return Path(path) if isinstance(path, str) and Path(path).is_file() else None


def list_weight_files(directory: Path) -> list[Path]:
    """Return a component's weight file or shards, which excludes variants such as `model.fp8.safetensors`."""
    paths = {directory / f"{stem}.safetensors" for stem in ("diffusion_pytorch_model", "model")}
    for index_path in directory.glob("*.safetensors.index.json"):
        with suppress(ValueError, KeyError):  # `from_pretrained` reports a corrupt index
            paths |= {directory / name for name in read_json(index_path)["weight_map"].values()}
    return sorted(filter(Path.is_file, paths))
