"""The container of checkpoints and saved models: JSON and safetensors in a zip file, with no pickle."""

from torchpipes.archive.container import read_archive, remove_unfinished, write_archive

__all__ = ["read_archive", "remove_unfinished", "write_archive"]
