"""Edits of stored files that keep their checksums valid, so that a test reaches the validation of their content."""

import json

from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from dlfm_jax.storage.checksums import PLACEHOLDER, embed_checksum


def read_file(path):
    """Return the header and the tensors of the file at `path`."""
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["dlfm"]), load_file(path)


def write_file(path, header, arrays):
    """Write `header` and `arrays` to `path`. Renew the header's checksum, and the checkpoint's record of it."""
    previous_checksum = header.get("checksum")
    save_file(arrays, path, {"dlfm": json.dumps(header | {"checksum": PLACEHOLDER} if previous_checksum else header)})
    if previous_checksum is None:
        return
    checksum = embed_checksum(path)
    progress_path = path.with_name("progress.safetensors")
    if path.stem.isdigit() and progress_path.exists():
        progress_header, progress_arrays = read_file(progress_path)
        progress_header["checksums"][int(path.stem)] = checksum
        write_file(progress_path, progress_header, progress_arrays)


def rewrite_file(path, arrays=None, **header):
    """Update the tensors and header of the file at `path`. A tensor that is None in `arrays` is deleted."""
    stored_header, stored_arrays = read_file(path)
    arrays = {key: array for key, array in (stored_arrays | (arrays or {})).items() if array is not None}
    write_file(path, stored_header | header, arrays)


def flip_bit(path, bit_index):
    """Invert one bit of the file at `path`. A negative `bit_index` counts from the end."""
    content = bytearray(path.read_bytes())
    content[bit_index // 8] ^= 1 << bit_index % 8
    path.write_bytes(content)
