"""Each scoring model's f(s, r, o, t) for one fact, in float64 NumPy, written from its paper.

A relation of R or more is the inverse of r - R.
"""

import numpy as np

R = 3
DATES = ((2014, 3, 7), (2014, 12, 31), (1987, 1, 20), (0, 1, 1))


def tied(formula):
    """For models whose inverse relation is the same fact read backwards."""
    return lambda p, s, r, o, t: formula(p, o, r - R, s, t) if r >= R else formula(p, s, r, o, t)


def complex_of(row):
    return row[..., : row.shape[-1] // 2] + 1j * row[..., row.shape[-1] // 2 :]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def ttranse(p, s, r, o, t, order=2):
    return -np.linalg.norm(p["entity"][s] + p["relation"][r] + p["time"][t] - p["entity"][o], order)


def ta_distmult(p, s, r, o, t):
    lstm, (year, month, day) = p["predicate"], DATES[t]
    tokens = [*map(int, f"{year:04}"), 10 + month - 1, *(22 + int(digit) for digit in f"{day:02}")]
    cell = hidden = np.zeros(p["entity"].shape[1])
    for x in [lstm["relation"][r], *lstm["token"][tokens]]:
        i, j, k, g = np.split(lstm["input"] @ x + lstm["recurrent"] @ hidden + lstm["bias"], 4)
        cell = sigmoid(j) * cell + sigmoid(i) * g
        hidden = sigmoid(k) * cell
    return np.sum(p["entity"][s] * hidden * p["entity"][o])


def de_simple(p, s, r, o, t):
    static = int(0.68 * p["relation"].shape[1])

    def z(entity, which):
        row = np.split(p["entity"][entity], 2)[which]
        waves = row[static:].reshape(3, 3, -1)
        return np.hstack(
            [row[:static], sum(a * np.sin(w * x + b) for (a, w, b), x in zip(waves, DATES[t], strict=True))]
        )

    return np.sum(z(s, 0) * p["relation"][r] * z(o, 1) + z(o, 0) * p["inverse"][r] * z(s, 1)) / 2


def tero(p, s, r, o, t):
    turn, entity = np.exp(1j * p["angle"][t]), complex_of(p["entity"])
    u = entity[s] * turn + complex_of(p["relation"][r]) - np.conj(entity[o] * turn)
    return -np.sum(np.abs(u.real) + np.abs(u.imag))


def tcomplex(p, s, r, o, t):
    m = complex_of(p["relation"][r]) * complex_of(p["time"][t])
    if "static_relation" in p:
        m += complex_of(p["static_relation"][r])
    return np.sum(complex_of(p["entity"][s]) * m * np.conj(complex_of(p["entity"][o]))).real


def as_matrices(row):
    """Under this map the geometric product is the matrix product, and the scalar part is half the trace."""
    a0, a1, a2, a3 = np.split(row, 4)
    return np.array([[a0 + a1, a2 + a3], [a2 - a3, a0 - a1]]).transpose(2, 0, 1)


def telm(p, s, r, o, t):
    conjugate = p["entity"][o] * np.repeat([1, -1, -1, -1], p["entity"].shape[1] // 4)
    product = as_matrices(p["entity"][s]) @ as_matrices(p["relation"][r]) @ as_matrices(p["time"][t])
    return np.einsum("kii->", product @ as_matrices(conjugate)) / 2


def boxte(p, s, r, o, t):
    def distance(x, box):
        v, size = np.abs(p["shape"][box]), p["size"][box, 0]
        half = v / np.exp(np.mean(np.log(v + 1e-8))) * (size + 1 if size > 0 else np.exp(size))
        low, high = np.tanh(p["centre"][box] - half), np.tanh(p["centre"][box] + half)
        offset, w = np.abs(x - (low + high) / 2), high - low + 1
        return np.linalg.norm(np.where((low <= x) & (x <= high), offset / w, offset * w - (w - 1) * (w - 1 / w) / 2))

    (base_s, bump_s), (base_o, bump_o) = np.split(p["entity"][s], 2), np.split(p["entity"][o], 2)
    time = p["mixing"][r] @ p["time"][t]
    return -distance(np.tanh(base_s + bump_o + time), r) - distance(np.tanh(base_o + bump_s + time), r + R)


FORMULAS = {
    "ttranse": tied(ttranse),
    "ta-distmult": tied(ta_distmult),
    "de-simple": tied(de_simple),
    "tero": tero,
    "telm": telm,
    "boxte": tied(boxte),
    "tcomplex": tcomplex,
    "tntcomplex": tcomplex,
}

RANKINGS = FORMULAS | {"tero": lambda p, s, r, o, t: tero(p, s, r, o, t) + tero(p, o, (r + R) % (2 * R), s, t)}
