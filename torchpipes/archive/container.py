"""Writing an archive so that it is either whole or absent, and reading one without trusting it."""

import contextlib
import json
import os
import uuid
import zipfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from torchpipes.archive.values import decode, encode
from torchpipes.errors import LoadError

_MANIFEST, _TENSORS = "manifest.json", "tensors.safetensors"
_MAX_MANIFEST_BYTES = 256 * 2**20
_UNFINISHED = ".torchpipes-unfinished-"


def write_archive(path: Path, kind: str, version: int, content: Any) -> None:
    """Store `content` at `path`. Whatever happens meanwhile, a file that was there is not harmed."""
    tensors: dict[str, torch.Tensor] = {}
    manifest = json.dumps({"kind": kind, "version": version, "content": encode(content, tensors)})
    unfinished = path.with_name(_UNFINISHED + uuid.uuid4().hex)
    try:
        with unfinished.open("xb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(_MANIFEST, manifest)
                archive.writestr(_TENSORS, safetensors.torch.save(tensors))
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
    _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    """Make a new name survive a power cut before anyone deletes an older file, where the system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove_unfinished(folder: Path) -> None:
    """Delete what a killed process left half written."""
    for path in folder.glob(f"{_UNFINISHED}*"):
        path.unlink()


def read_archive(path: Path, kind: str, version: int) -> Any:
    """The content of an archive of this kind, in a format up to `version`."""
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(_member(archive, _MANIFEST, _MAX_MANIFEST_BYTES))
            if manifest["kind"] != kind:
                raise LoadError(f"{path} is a {manifest['kind']!r} file, not a {kind}.")
            if manifest["version"] > version:
                raise LoadError(f"{path} has format version {manifest['version']}. Upgrade torchpipes to read it.")
            return decode(manifest["content"], safetensors.torch.load(_member(archive, _TENSORS, path.stat().st_size)))
    except LoadError:
        raise
    except Exception as error:  # zip, JSON and safetensors each fail in many ways on a damaged file
        raise LoadError(f"{path} cannot be read as a {kind}: {type(error).__name__}: {error}.") from error


def _member(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    if archive.getinfo(name).file_size > limit:
        raise ValueError(f"{name} is larger than {limit:,} bytes")
    return archive.read(name)
