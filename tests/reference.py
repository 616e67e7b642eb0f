"""The papers' equations as plain float64 loops. This module shares no code with the package.

`weights` is a dict with the keys "bias" and (field, value, entry), where entry is None for the linear weight.
`entry_blocks` lists the private fields of each entry. A row is a list of (field, value, x) tokens.
"""

import math
from collections import defaultdict
from itertools import combinations

import numpy as np

COMPLEX_STEP = 1e-30
"""Im f(θ + ih) / h is the derivative of a polynomial f to full precision, for this h."""


def compute_field_factor(weights, row, field, entry):
    """Return Σ x·v / √n over the n tokens of `field` in `row` (DLFM paper, II-B)."""
    tokens = [(value, x) for token_field, value, x in row if token_field == field]
    return sum((x * weights[field, value, entry] for value, x in tokens), 0.0) / math.sqrt(max(len(tokens), 1))


def compute_base_logit(weights, row, field_count):
    """Return the bias plus the linear term of each field of `row`."""
    return weights["bias"] + sum(compute_field_factor(weights, row, field, None) for field in range(field_count))


def compute_offset_logit(weights, row, entry_blocks, field_count, ad_fields):
    """DLFM paper, II-A: the user vector is the product of the fields' vectors, extended with ones."""
    user_vector = np.ones(len(entry_blocks), complex)
    ad_vector = np.zeros(len(entry_blocks), complex)
    for field in range(field_count):
        for entry, block in enumerate(entry_blocks):
            if field in ad_fields:
                ad_vector[entry] += compute_field_factor(weights, row, field, entry)
            elif field in block:
                user_vector[entry] *= compute_field_factor(weights, row, field, entry)
    return compute_base_logit(weights, row, field_count) + user_vector @ ad_vector


def compute_ffm_logit(weights, row, entry_blocks, field_count, ad_fields):
    """DLFM paper, Eq. 3."""
    logit = compute_base_logit(weights, row, field_count)
    for f, g in combinations(range(field_count), 2):
        for entry, block in enumerate(entry_blocks):
            if block == (f, g):
                logit += compute_field_factor(weights, row, f, entry) * compute_field_factor(weights, row, g, entry)
    return logit


def compute_fm_logit(weights, row, entry_blocks, field_count, ad_fields):
    """FTRFL paper, Eq. 1."""
    logit = weights["bias"] + sum(x * weights[field, value, None] for field, value, x in row)
    for (f, i, x_i), (g, j, x_j) in combinations(row, 2):
        logit += sum(weights[f, i, entry] * weights[g, j, entry] for entry in range(len(entry_blocks))) * x_i * x_j
    return logit


LOGIT_FUNCTIONS = {
    "offset": compute_offset_logit,
    "ffm": compute_ffm_logit,
    "fm": compute_fm_logit,
    "lr": compute_fm_logit,
}


def apply_sgd(w, g, accumulators, learning_rate):
    return w - learning_rate * g


def apply_adagrad(w, g, accumulators, learning_rate, initial_accumulator):
    accumulators["n"] += g**2
    return w - learning_rate * g / math.sqrt(initial_accumulator + accumulators["n"])


def apply_offset_adagrad(w, g, accumulators, learning_rate, alpha, beta):
    accumulators["sum"] += abs(g)
    return w - learning_rate / (alpha + accumulators["sum"] ** beta) * g


def apply_ftrl(w, g, accumulators, learning_rate, beta, l1, l2):
    if g == 0:
        return w
    sigma = (math.sqrt(accumulators["n"] + g**2) - math.sqrt(accumulators["n"])) / learning_rate
    accumulators["z"] += g - sigma * w
    accumulators["n"] += g**2
    z = accumulators["z"]
    if abs(z) <= l1:
        return 0.0
    return -(z - math.copysign(l1, z)) / ((beta + math.sqrt(accumulators["n"])) / learning_rate + l2)


UPDATE_RULES = {"sgd": apply_sgd, "adagrad": apply_adagrad, "offset_adagrad": apply_offset_adagrad, "ftrl": apply_ftrl}
"""Each maps a weight w and its gradient g to the new weight, and updates the weight's `accumulators` in place."""


def compute_log_loss(logit, label):
    probability = 1 / (1 + math.exp(-logit))
    return -label * math.log(probability) - (1 - label) * math.log(1 - probability)


class Trainer:
    """Trains `weights` in place. A (field, value) in `unseen` reads the fallback, value 0, until its first update."""

    def __init__(self, compute_logit, weights, update_rule, l2, unseen=()):
        self.compute_logit = compute_logit
        self.weights = weights
        self.update_rule = update_rule
        self.l2 = l2
        self.unseen = set(unseen)
        self.accumulators = defaultdict(lambda: defaultdict(float))

    def find_row_keys(self, row):
        """Return the keys of the weights that `row` reads."""
        values = {(field, value) for field, value, _ in row}
        return [key for key in self.weights if key == "bias" or key[:2] in values]

    def train_batch(self, rows, labels, row_weights):
        """Sum each weight's gradients over `rows`, and update it once. Return the logits before the update."""
        for key in self.weights:
            if key[:2] in self.unseen:
                self.weights[key] = self.weights[key[0], 0, key[2]]
        logits = []
        gradients = defaultdict(float)
        for row, label, row_weight in zip(rows, labels, row_weights, strict=True):
            logit = self.compute_logit(self.weights, row).real
            logits.append(logit)
            residual = 1 / (1 + math.exp(-logit)) - label
            for key in self.find_row_keys(row):
                perturbed_weights = self.weights | {key: self.weights[key] + COMPLEX_STEP * 1j}
                logit_derivative = self.compute_logit(perturbed_weights, row).imag / COMPLEX_STEP
                occurrences = sum((field, value) == key[:2] for field, value, _ in row)
                gradient = residual * logit_derivative + self.l2 * occurrences * self.weights[key]
                gradients[key] += row_weight * gradient
                if key[:2] in self.unseen:
                    gradients[key[0], 0, key[2]] += row_weight * gradient
        for key, gradient in gradients.items():
            self.weights[key] = self.update_rule(self.weights[key], gradient, self.accumulators[key])
        self.unseen -= {key[:2] for key in gradients}
        return logits
