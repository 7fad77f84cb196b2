"""Writing an archive atomically, and reading one that may be damaged or malicious."""

import contextlib
import hashlib
import json
import os
import shutil
import uuid
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch

from torchpipes.archive.values import Describe, Encoder, Makers, decode
from torchpipes.errors import LoadError

_MANIFEST, _TENSORS, _CHECKSUM = "manifest.json", "tensors.safetensors", "sha256"
_MAX_MANIFEST_BYTES = 256 * 2**20
_UNFINISHED = ".torchpipes-unfinished-"


def write_archive(
    path: Path,
    kind: str,
    version: int,
    content: Any,
    describe: Describe | None = None,
    sealed: bool = False,
    check: Callable[[Path], None] | None = None,
) -> None:
    """Store `content` at `path`. If writing fails, an existing file stays intact.

    A `sealed` archive has a checksum. `check` gets the finished temporary file, and may raise to keep it from
    replacing `path`.
    """
    with replacing(path, check) as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in _entries(kind, version, content, describe, sealed).items():
            archive.writestr(zipfile.ZipInfo(name), data)  # without a date, equal content is equal bytes


@contextlib.contextmanager
def replacing(path: Path, check: Callable[[Path], None] | None = None) -> Iterator[BinaryIO]:
    """A temporary file that replaces `path`, with the same permissions, once it is complete, on disk and checked."""
    unfinished = path.with_name(_UNFINISHED + uuid.uuid4().hex)
    try:
        with unfinished.open("xb") as file:
            with contextlib.suppress(OSError):  # there may be no earlier file, or no modes on this file system
                shutil.copymode(path, unfinished)
            yield file
            file.flush()
            os.fsync(file.fileno())
        if check is not None:
            check(unfinished)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
    _sync_folder(path.parent)


def _entries(kind: str, version: int, content: Any, describe: Describe | None, sealed: bool) -> dict[str, bytes]:
    encoder = Encoder(describe)
    manifest = json.dumps({"kind": kind, "version": version, "content": encoder.encode(content)}).encode()
    tensors = safetensors.torch.save(encoder.tensors)
    return {_MANIFEST: manifest, _TENSORS: tensors, **({_CHECKSUM: _checksum(manifest, tensors)} if sealed else {})}


def _checksum(manifest: bytes, tensors: bytes) -> bytes:
    digest = hashlib.sha256(manifest)
    digest.update(tensors)
    return digest.hexdigest().encode()


def _sync_folder(folder: Path) -> None:
    """Flush the folder's entries, where the system can, so that a rename is durable before older files are deleted."""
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


def read_archive(path: Path, kind: str, version: int, makers: Makers | None = None, sealed: bool = False) -> Any:
    """The content of an archive of this kind, in a format up to `version`."""
    try:
        with zipfile.ZipFile(path) as archive:
            require_unpacked(archive, path.stat().st_size)
            content, tensors = _read_entries(archive, kind, version, sealed)
        return decode(content, tensors, makers or {})
    except Exception as error:  # zip, JSON and safetensors each fail in many ways on a damaged file
        raise LoadError(f"{path} cannot be read as a {kind}: {_reason(error)[:1000].rstrip('.')}.") from error


def _reason(error: Exception) -> str:
    if isinstance(error, zipfile.BadZipFile):
        return f"it is cut off, damaged or of another format, such as a pickle ({error})"
    return str(error) if isinstance(error, LoadError) else f"{type(error).__name__}: {error}"


def require_unpacked(archive: zipfile.ZipFile, size: int) -> None:
    """Raise unless a zip file of `size` bytes is uncompressed, so that reading it takes no more memory than that."""
    entries = archive.infolist()
    if sum(entry.file_size for entry in entries) > size:
        raise LoadError(f"its content is larger than the file's {size:,} bytes")
    if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
        raise LoadError("it was compressed after it was written")


def _read_entries(archive: zipfile.ZipFile, kind: str, version: int, sealed: bool) -> tuple[Any, Any]:
    if archive.getinfo(_MANIFEST).file_size > _MAX_MANIFEST_BYTES:
        raise LoadError(f"{_MANIFEST} is larger than {_MAX_MANIFEST_BYTES:,} bytes")
    text = archive.read(_MANIFEST)
    manifest = json.loads(text)
    if manifest["kind"] != kind:
        raise LoadError(f"it is a {manifest['kind']!r} file, not a {kind}")
    if manifest["version"] > version:
        raise LoadError(f"it has format version {manifest['version']}. Upgrade torchpipes to read it")
    tensors = archive.read(_TENSORS)
    if sealed and archive.read(_CHECKSUM) != _checksum(text, tensors):
        raise LoadError("it was changed after it was written: the checksum does not match")
    return manifest["content"], safetensors.torch.load(tensors)
