import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import xxhash

import dlfm_jax as dlfm
from dlfm_jax import DlfmError
from dlfm_jax.storage.checksums import DamagedFileError
from dlfm_jax.storage.run_request import RunRequest
from dlfm_jax.storage.tensor_file import identify_file, read_tensors, write_tensors

from stored_files import flip_bit, read_file, write_file

FIXTURES = Path(__file__).with_name("stored") / "1"


def iterate_flipped_bits(path):
    """Invert each bit of the file at `path` in turn."""
    with path.open("rb+", buffering=0) as file:
        for offset, byte in enumerate(path.read_bytes()):
            for bit in range(8):
                os.pwrite(file.fileno(), bytes([byte ^ 1 << bit]), offset)
                yield
            os.pwrite(file.fileno(), bytes([byte]), offset)


def test_every_flipped_bit_is_detected_even_in_tensor_that_is_not_loaded(tmp_path):
    path = tmp_path / "file"
    write_tensors(path, {"rate": 1e-5, "name": "Köln"}, {"a": np.ones(3, np.float32), "b": np.zeros((0, 2), np.int8)})
    for _ in iterate_flipped_bits(path):
        with pytest.raises(DamagedFileError, match=re.escape(str(path))):
            read_tensors(path, "model", lambda key: False)
    assert read_tensors(path, "model")[0]["name"] == "Köln"


def test_every_flipped_bit_of_request_is_detected(tmp_path):
    path = tmp_path / "request.json"
    request = RunRequest(dlfm.load_config({"model.k": 8}), ".")
    request.write_json(path)
    for _ in iterate_flipped_bits(path):
        with pytest.raises(DamagedFileError, match=re.escape(str(path))):
            RunRequest.read_json(path)
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert RunRequest.read_json(path) == request


def test_checksum_is_documented_hash_of_whole_file(tmp_path):
    checksum = write_tensors(tmp_path / "file", {}, {"a": np.arange(100_001)})
    assert xxhash.xxh3_128_hexdigest((tmp_path / "file").read_bytes().replace(checksum.encode(), b"0" * 32)) == checksum


@pytest.mark.parametrize(("kind", "save"), [("model", dlfm.save_model), ("export", dlfm.export)])
def test_damaged_weight_is_refused_by_every_reader(kind, save, tmp_path):
    path = tmp_path / "file.safetensors"
    save(dlfm.load_model(FIXTURES / "offset.safetensors"), path)
    flip_bit(path, -8 * 200)
    assert identify_file(path) == kind
    for read in (dlfm.load_model, dlfm.inspect, lambda path: dlfm.predict(path, FIXTURES / "log.csv")):
        with pytest.raises(DlfmError, match=r"file\.safetensors is .*damaged.*does not match its checksum"):
            read(path)


def test_only_version_1_may_lack_checksum(tmp_path):
    path = shutil.copyfile(FIXTURES / "offset.safetensors", tmp_path / "model")
    header, arrays = read_file(path)
    for version, message in [(0, "expected a positive integer"), (2, "lacks 'checksum'"), (3, "newer release")]:
        write_file(path, header | {"format_version": version}, arrays)
        with pytest.raises(DlfmError, match=message):
            dlfm.load_model(path)
