"""An independent scorer for exported models, written from docs/model-file.md. It does not import `dlfm_jax`."""

import json
from itertools import combinations
from math import isnan, log

import mmh3
import numpy as np
from safetensors import safe_open


def predict_records(path, records):
    with safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["dlfm"])
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    logit_shift = log(header["config"]["data"]["negative_rate"])
    return [1 / (1 + np.exp(-compute_logit(header, tensors, record) - logit_shift)) for record in records]


def read_matrix(tensors, key):
    if key in tensors:
        matrix = tensors[key].astype(float)
    else:
        matrix = np.zeros(tensors[f"{key}/shape"])
        is_nonzero = np.unpackbits(tensors[f"{key}/mask"])[: matrix.size] == 1
        matrix.ravel()[is_nonzero] = tensors[f"{key}/nonzero"]
    return matrix * tensors.get(f"{key}/scales", 1)


def encode_cell(field, tensors, prefix, cell):
    """Return the (id, value) of each token of `cell`. The keys of the field's encoder start with `prefix`."""
    if field["kind"] == "buckets":
        return [(1 if isnan(cell) else 2 + int((tensors[f"{prefix}/edges"] < cell).sum()), 1.0)]
    if field["kind"] == "multiplier":
        return [(1, 0.0 if isnan(cell) else np.clip(cell / field["unit"], -4, 4))]
    vocabulary = (
        tensors[f"{prefix}/hashes"].tolist()
        if field["hash_bits"]
        else json.loads(tensors[f"{prefix}/values"].tobytes())
    )
    tokens = []
    for key in filter(None, cell.split(field["separator"])) if field["separator"] else [str(cell)]:
        value = 1.0
        if field["unit"]:
            key, weight = key.rsplit(":", 1)
            value = np.clip(float(weight) / field["unit"], -4, 4)
        if field["hash_bits"]:
            key = mmh3.hash(key, signed=False) % 2 ** field["hash_bits"]
        tokens.append((vocabulary.index(key) + 1 if key in vocabulary else 0, value))
    return tokens


def compute_logit(header, tensors, record):
    config = header["config"]
    kind = config["model"]["kind"]
    user_count = len(config["data"]["user"])
    factored_count = user_count + len(config["data"]["ad"])
    logit = float(tensors["bias/weights"])
    field_vectors = []
    token_vectors = []
    for index, field in enumerate(header["fields"]):
        is_linear_only = index >= factored_count
        weights = read_matrix(tensors, f"fields/{index}/weights")
        tokens = encode_cell(field, tensors, f"fields/{index}/encoder", record[field["name"]])
        scaled_rows = np.reshape([value * weights[row] for row, value in tokens if value], (-1, weights.shape[1]))
        vector = scaled_rows.sum(axis=0)
        if kind not in ("fm", "lr") and not is_linear_only:
            vector /= max(len(scaled_rows), 1) ** 0.5
        first_factor = int(config["model"]["linear"] or is_linear_only)
        logit += vector[:first_factor].sum()
        if not is_linear_only:
            field_vectors.append(vector[first_factor:])
            token_vectors.extend(scaled_rows[:, first_factor:])

    if kind == "fm":
        return logit + sum(left @ right for left, right in combinations(token_vectors, 2))
    if kind == "fwfm":
        products = np.array(field_vectors) @ np.array(field_vectors).T
        return logit + np.sum(read_matrix(tensors, "coupling/weights") * products) / 2
    if kind == "fmfm":
        factors = np.concatenate(field_vectors)
        return logit + factors @ read_matrix(tensors, "coupling/weights") @ factors / 2
    blocks = {
        "lr": [],
        "ffm": [*combinations(range(factored_count), 2)],
        "offset": [*combinations(range(user_count), 1), *combinations(range(user_count), 2)],
    }
    factor_iterators = [iter(vector) for vector in field_vectors]
    for fields, length in zip(blocks[kind], tensors["blocks/lengths"], strict=True):
        for _ in range(length):
            term = np.prod([next(factor_iterators[field]) for field in fields])
            if kind == "offset":
                term *= sum(next(ad_factors) for ad_factors in factor_iterators[user_count:])
            logit += term
    return logit
