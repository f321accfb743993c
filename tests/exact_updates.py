"""The update rules that have kernels, as Keras documents them, in float64 NumPy."""

import collections

import numpy as np


class Exact:
    """One variable and its state. Only the optimizer's settings are read."""

    def __init__(self, optimizer, weights):
        self.o, self.w, self.t = optimizer, weights, 0
        self.rate = optimizer.get_config()["learning_rate"]
        self.state = collections.defaultdict(float)

    def step(self, g):
        self.t += 1
        self.w = self.w * (1 - self.rate * (self.o.weight_decay or 0))
        self.w = self.w - getattr(self, type(self.o).__name__.lower())(g)

    def average(self, name, value, keep):
        self.state[name] = keep * self.state[name] + (1 - keep) * value
        return self.state[name]

    def momentum(self, change):
        self.state["momentum"] = self.o.momentum * self.state["momentum"] + change
        return self.state["momentum"]

    def sgd(self, g):
        m = self.momentum(self.rate * g)
        return self.o.momentum * m + self.rate * g if self.o.nesterov else m

    def adam(self, g):
        o = self.o
        m, v = self.average("m", g, o.beta_1), self.average("v", g * g, o.beta_2)
        if o.amsgrad:
            v = self.state["most"] = np.maximum(self.state["most"], v)
        correction = np.sqrt(1 - o.beta_2**self.t) / (1 - o.beta_1**self.t)
        return self.rate * correction * m / (np.sqrt(v) + o.epsilon)

    adamw = adam

    def rmsprop(self, g):
        v = self.average("v", g * g, self.o.rho)
        if self.o.centered:
            v = v - self.average("m", g, self.o.rho) ** 2
        return self.momentum(self.rate * g / np.sqrt(v + self.o.epsilon))

    def adagrad(self, g):
        self.state["sum"] += g * g
        total = self.o.initial_accumulator_value + self.state["sum"]
        return self.rate * g / np.sqrt(total + self.o.epsilon)

    def lion(self, g):
        direction = np.sign(self.o.beta_1 * self.state["m"] + (1 - self.o.beta_1) * g)
        self.average("m", g, self.o.beta_2)
        return self.rate * direction

    def lamb(self, g):
        o = self.o
        m = self.average("m", g, o.beta_1) / (1 - o.beta_1**self.t)
        v = self.average("v", g * g, o.beta_2) / (1 - o.beta_2**self.t)
        u = m / (np.sqrt(v) + o.epsilon)
        sizes = np.linalg.norm(np.ravel(self.w)), np.linalg.norm(np.ravel(u))
        return self.rate * u * (sizes[0] / sizes[1] if all(sizes) else 1)
