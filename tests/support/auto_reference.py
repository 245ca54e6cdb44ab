"""Auto in float64 NumPy, following docs/auto.md. It shares no code with coinstep.

Block-diagonal factors are held as whole matrices, and each matrix of a stack is its own object.
"""

import math
import statistics

import numpy as np
from scipy.sparse import eye_array


def rms(x):
    return math.sqrt(np.mean(np.square(x)))


def young(t):
    return max(5 / (t + 4), 0.003)


def cosine(a, b):
    return np.sum(a * b) / (np.linalg.norm(a) * np.linalg.norm(b) or 1)


def samples(t):
    return min(t, 16 + math.floor((t - 16) * 0.381966))


def stack_shape(w):
    shape = list(w.shape)
    while len(shape) > 2 and shape[0] == 1:
        shape.pop(0)
    if len(shape) < 2:
        return 1, 1, w.size
    if len(shape) == 3 and min(shape[1:]) >= 16:
        return tuple(shape)
    return 1, shape[0], w.size // shape[0]


def shows_training(matrix):
    lines = (matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T)[:128, :1024]
    if lines.std() < 1e-6 * abs(lines.mean()) or not lines.any():
        return False
    lines, (m, n) = (lines - lines.mean()) / lines.std(), lines.shape
    products = [(lines[i] @ lines[j]) ** 2 / n for i in range(m) for j in range(i)]
    overlap, kurtosis = np.mean(products or [0]), np.mean(lines**4) - 3
    return overlap > 1 + 16 / m or kurtosis > max(8 * math.sqrt(24 / lines.size), 0.5)


def blocks_of(length, other, filters=False):
    """The index ranges of a side's blocks, and how many lines the last one lacks."""
    if length == 1 or length > max(512, 4 * other) or (length > 128 and other < 16):
        return []
    count = 1 if length <= 128 else math.ceil(length / (128 if filters else min(128, other)))
    size = math.ceil(length / count)
    return [(slice(first, min(first + size, length)), size) for first in range(0, length, size)]


def is_orthogonalised(x):
    short, long = sorted(x.shape)
    return short >= 48 and long <= max(16384, 4 * short)


def newton_schulz(x):
    if not is_orthogonalised(x):
        return x
    height = len(x) if x.shape[1] <= 128 else math.ceil(len(x) / math.ceil(len(x) / 128))
    strips = []
    for strip in np.split(x, range(height, len(x), height)):
        u, s, vt = np.linalg.svd(strip, full_matrices=False)
        s = s / (norm := np.sum(s**4) ** 0.25 or 1)
        if min(x.shape) < 128:
            s = 5.53 * s - 13.21 * s**3 + 8.91 * s**5
        else:
            s = 7.567 * s - 20.865 * s**3 + 14.736 * s**5
            s = 3.185 * s - 2.305 * s**3 + 0.461 * s**5
        strips.append(norm * (u * s) @ vt)
    return np.concatenate(strips)


class Soap:
    def __init__(self, rows, columns, size, depthwise, filters):
        self.blocks = [
            [] if depthwise else blocks_of(rows, columns),
            blocks_of(columns, rows, filters),
        ]
        sides = zip((rows, columns), self.blocks, strict=True)
        self.bases = [np.eye(length) if blocks else eye_array(length) for length, blocks in sides]
        self.factors = [0, 0]
        self.variances = [np.ones(rows), np.ones(columns)]
        factored = size >= (2**10 if all(self.blocks) else 2**16)
        self.squares = None if factored else np.zeros((rows, columns))
        self.t = 0

    def relative(self, side):
        return self.variances[side] / self.variances[side].mean() + 0.03

    def __call__(self, grad, momentum, grad_mean_square, count):
        self.t += 1
        n, (p, q), due = samples(self.t), self.bases, False
        side, sampled = 1 - bin(n - 1).count("1") % 2, n > samples(self.t - 1)
        if sampled and self.blocks[side]:
            half = (grad @ q) if side == 0 else (p.T @ grad).T
            weight = count and min(2 * max(2 / (n + 1), 0.03), 1)
            seen = half / self.relative(1 - side) @ half.T
            self.factors[side] = (1 - weight) * self.factors[side] + weight * seen
            pair_end = n + n % 2
            due = math.isqrt(4 * pair_end) > math.isqrt(4 * (pair_end - 2))

        squares, weight = (p.T @ grad @ q) ** 2, count and young(count)
        if self.squares is not None:
            self.squares = (1 - weight) * self.squares + weight * squares
            u = p.T @ momentum @ q / np.sqrt(self.squares + 1e-8 * grad_mean_square)
            u = p @ newton_schulz(u) @ q.T
            if due:
                self.refresh(side, grad.any(0))
            return u

        if all(self.blocks) and self.t > 16:
            weight = sampled * min(weight / 0.381966, 1)
        for each, lines in enumerate((squares, squares.T)):
            seen = (lines / self.relative(1 - each)).mean(1)
            self.variances[each] = (1 - weight) * self.variances[each] + weight * seen
        if due:
            self.refresh(side, grad.any(0))
        p, q = self.bases

        def whiten(x, powers):
            v = np.outer(*(self.relative(each) ** power for each, power in enumerate(powers)))
            return p @ (p.T @ x @ q / np.sqrt(v)) @ q.T

        momentum = momentum / math.sqrt(self.variances[0].mean())
        if not is_orthogonalised(momentum):
            return whiten(momentum, (1, 1))
        flat = newton_schulz(whiten(momentum, [0.75 if b else 1 for b in self.blocks]))
        return whiten(flat, [0.75 if b else 0 for b in self.blocks])

    def refresh(self, side, active):
        basis, carry = self.bases[side].copy(), np.zeros_like(self.bases[side])
        for lines, size in self.blocks[side]:
            factor, old = self.factors[side][lines, lines], basis[lines, lines]
            old = old / np.linalg.norm(old, axis=1, keepdims=True)
            factor, scales = factor * size / np.trace(factor), np.ones(len(factor))
            if side == 1:
                variances = np.diag(factor) + 1e-12
                median = statistics.median_low([*variances[active[lines]]] or [math.inf])
                scales = np.minimum(4 * median / variances, 1) ** 0.25
                factor = factor * np.outer(scales, scales)
                factor *= size / np.trace(factor)
            new = np.linalg.qr(factor @ old + 1e-4 * old)[0]
            carry[lines, lines], basis[lines, lines] = (new.T @ old) ** 2, scales[:, None] * new
        self.bases[side] = basis
        if self.squares is None:
            self.variances[side] = carry @ self.variances[side]
        else:
            self.squares = self.squares @ carry.T if side else carry @ self.squares
            self.variances = [self.squares.mean(1), self.squares.mean(0)]


class Track:
    """One tensor's run."""

    def __init__(self, w, trained, alone, steps_left):
        self.w, self.start, self.average = w, w.copy(), w.copy()
        self.shape, self.is_matrix = stack_shape(w), w.ndim >= 2 and w.size >= 2
        depth, rows, columns = self.shape
        own, usual = rms(w.reshape(self.shape)[0]), 1 / math.sqrt(3 * columns)
        self.reference, self.size = 0, 0.004 if w.size < 32 else 0.002
        if self.is_matrix:
            self.size = 0.19 * (0.06 if own < min(usual, 0.1) / 30 else math.sqrt(own * usual))
            depthwise = w.ndim > 2 and depth == 1 and w.shape[1] == 1
            filters = w.ndim > 2 and depth == 1 and columns > w.shape[1]
            self.soaps = [Soap(rows, columns, w.size, depthwise, filters) for _ in range(depth)]
        elif alone and w.size < 32:
            self.reference = own or 0.2
            self.size = 0.04 * self.reference
        if trained:
            self.size *= min(8 / min(rows, columns), 0.3) if min(rows, columns) >= 4 else 0.1
        self.size *= max(500 / steps_left, 1) ** 0.4
        self.trained, self.t, self.unit = trained, 0, math.inf
        self.momentum = self.squares = self.mean_square = self.update_square = 0
        self.cosine_square = self.streak = self.rounds = self.swell = self.surge = 0
        self.alignment = self.radial_square = self.radial_slope = self.cycling = 0
        self.gain = self.kept = self.wealth = self.peak = 1

    def clipped(self, grad):
        if self.t <= 3:
            self.unit = min(self.unit, rms(grad))
        grad = grad / self.unit
        if self.t > 1:
            grad = grad * min(1, math.sqrt(max(self.t, 9) * self.mean_square) / rms(grad))
        self.mean_square += 4 / (self.t + 3) * (rms(grad) ** 2 - self.mean_square)
        return grad

    def look(self, grad):
        self.radial, self.weight_rms = cosine(grad, self.w), rms(self.w)
        self.back = cosine(grad, self.gain * self.start - self.w)
        self.turn = cosine(grad, self.momentum)

    def bet(self, grad, weight):
        c = self.back
        self.cosine_square += 8 / (self.t + 6) * (c**2 - self.cosine_square)
        coin = rms(grad) * c / math.sqrt(self.mean_square * self.cosine_square)
        self.streak += 0.1 * (coin - self.streak)
        self.rounds = max(self.rounds + weight * (1 - 3 * np.clip(self.streak, 0, 1) ** 3), -8)
        self.swell += 0.1 * (rms(grad) ** 2 / self.mean_square - self.swell)
        if coin > 0 and self.swell > 1:
            coin /= 6 * self.swell - 5
        coin += 2 * min(self.alignment, 0) ** 3
        gain = 1.8 * weight * coin / (self.rounds + 14)
        gain += 0.5 * max(self.alignment, 0) ** 3 * math.log(self.peak / self.wealth)
        self.size, self.wealth = self.size * math.exp(gain), self.wealth * math.exp(gain)
        self.peak = max(self.peak, self.wealth)

    def learned_decay(self, grad, gamma):
        c = self.radial
        self.radial_square += 8 / (self.t + 7) * (c**2 - self.radial_square)
        slope = (
            rms(grad) * c / math.sqrt(self.mean_square * (self.radial_square + 0.01 / grad.size))
        )
        self.radial_slope += 0.2 * (slope - self.radial_slope)
        step = self.size / (self.weight_rms + 4 * self.size)
        share = max(0.3 * gamma * step * np.clip(self.radial_slope, -2, 2), self.gain - 1)
        self.gain *= 1 - share
        return share

    def direction(self, grad, in_game):
        weight = np.clip(0.35 * math.exp(4 * self.alignment**3), 0.05, 0.7)
        weight = 1.4 if in_game else weight
        surprise = grad - 0.8 * self.momentum
        self.momentum += max(1 / self.t, weight) * (grad - self.momentum)
        ahead = self.momentum + 0.65 * weight * (not in_game) * (grad - self.momentum)
        if not self.is_matrix:
            self.squares += young(self.t) * (grad**2 - self.squares)
            return ahead / np.sqrt(self.squares)
        pairs = zip(
            self.soaps, surprise.reshape(self.shape), ahead.reshape(self.shape), strict=True
        )
        u = np.stack([soap(g, m, self.mean_square, self.t) for soap, g, m in pairs]).reshape(
            grad.shape
        )
        self.update_square += 2 / (self.t + 1) * (rms(u) ** 2 - self.update_square)
        return u / (4 * max(math.sqrt(self.update_square), rms(u) / 3))

    def step(self, grad, taken, in_game, sampled, gamma, lr, weight_decay, epoch, cap):
        self.t += 1
        gamma, grad = gamma * min(self.t / 5, 1), self.clipped(grad)
        large = rms(grad) ** 2 > 4 * self.mean_square
        self.surge += 0.25 * (large - self.surge)
        if self.surge > 0.75 and self.t > 20:
            self.t, self.rounds = 20, min(self.rounds, 20)
        if sampled:
            self.look(grad)
        share = min(0.05 * rms(grad) / math.sqrt(self.mean_square), 1)
        self.alignment += share * (self.turn - self.alignment)
        if self.is_matrix and not large:
            circling = max(self.alignment, 0) ** 3 * max(-self.streak, 0)
            self.cycling += circling * rms(grad) / self.mean_square**0.5 * self.t**2 / taken**3
            self.cycling = min(self.cycling, 0.0019)
        if self.t > 1:
            self.bet(grad, gamma / lr**0.7 / (1 + (self.t / epoch) ** 2))
        size = self.size = min(self.size, cap)
        shrink = self.learned_decay(grad, gamma) if self.is_matrix else 0
        if self.reference:
            own = np.maximum(abs(self.w), np.where(self.start == 0, 0.2, abs(self.start)))
            size = np.minimum(size * own / self.reference, cap)
        if weight_decay:
            self.w *= 1 - gamma * self.size * weight_decay
        elif self.is_matrix and not self.trained:
            self.w *= 1 - gamma / (1.5 * epoch)
        u = self.direction(grad, in_game)
        self.settled = self.average if self.kept == 1 else self.settled
        self.kept *= 1 - 12 / (self.t + 11)
        step = gamma * size * u
        if in_game and sampled:
            step *= u * self.momentum > 0
            step += min(16 * (1 - self.kept), 0.08) * (self.w - self.settled)
        self.w -= (self.momentum != 0) * (step + shrink * self.w)
        self.average = self.kept * self.settled + (1 - self.kept) * self.w
        self.kept = 1 if sampled else self.kept


class Reference:
    """Trains the arrays `weights` in place."""

    huge = 2**19

    def __init__(self, weights, total_steps=None, weight_decay=0, epochs=None, max_step_size=None):
        self.weights, self.total, self.tracks, self.taken = weights, total_steps, {}, 0
        epoch = max(total_steps / min(epochs, 20), 25) if epochs else math.inf
        self.options = weight_decay, epoch, max_step_size or math.inf

    @property
    def in_game(self):
        return np.mean([t.cycling for t in self.tracks.values() if t.is_matrix] or [0]) > 0.001

    def welcome(self, joining):
        shapes = {n: stack_shape(self.weights[n]) for n in joining}
        shown = {n: shows_training(self.weights[n].reshape(shapes[n])[0]) for n in joining}
        majority = sum(self.weights[n].size * (1 if shown[n] else -1) for n in joining) > 0
        alone = all(w.ndim < 2 or w.size < 2 for w in self.weights)
        for n in joining:
            small = min(shapes[n][1:]) < 4 or max(shapes[n][1:]) < 32
            left = self.total - self.taken if self.total else math.inf
            self.tracks[n] = Track(self.weights[n], shown[n] or (small and majority), alone, left)

    def step(self, grads, lr=1.0):
        """`grads` maps the numbers of some weights to their gradients."""
        if not all(np.isfinite(grad).all() for grad in grads.values()):
            for track in (self.tracks[n] for n in grads if self.tracks[n].is_matrix):
                for soap in track.soaps:
                    soap(np.zeros(track.shape[1:]), np.zeros(track.shape[1:]), track.mean_square, 0)
            return
        self.welcome(grads.keys() - self.tracks.keys())
        own = min((self.total - self.taken) / (0.5 * self.total), 1) if self.total else 1
        self.taken += 1
        huge = {n: t for n, t in self.tracks.items() if t.is_matrix and t.w.size >= self.huge}
        sampled = any(samples(t.soaps[0].t + 1) > samples(t.soaps[0].t) for t in huge.values())
        in_game = self.in_game
        for n, grad in grads.items():
            track = self.tracks[n]
            seen = in_game and track.is_matrix, sampled or n not in huge
            track.step(grad, self.taken, *seen, min(own, lr), lr, *self.options)
