"""PUCT as the paper describes it: one tree of objects, one leaf at a time, by recursion."""

import math


class Node:
    """`evaluate` takes an OpenSpiel state, and returns each move's prior and the mover's value."""

    def __init__(self, state, evaluate):
        self.state, self.children = state, {}
        priors, self.value = evaluate(state)
        self.priors = {move: priors[move] for move in state.legal_actions()}
        self.visits, self.sums = dict.fromkeys(self.priors, 0), dict.fromkeys(self.priors, 0.0)

    def simulate(self, evaluate, exploration):
        """Return the value that one more simulation finds, for this node's mover."""
        weight = exploration * math.sqrt(1 + sum(self.visits.values()))

        def score(move):
            mean = self.sums[move] / self.visits[move] if self.visits[move] else self.value
            return mean + weight * self.priors[move] / (1 + self.visits[move])

        move, mover = max(self.priors, key=score), self.state.current_player()
        after = self.children[move].state if move in self.children else self.state.child(move)
        if after.is_terminal():
            value = after.returns()[mover]
        else:
            if move in self.children:
                value = self.children[move].simulate(evaluate, exploration)
            else:
                self.children[move] = Node(after, evaluate)
                value = self.children[move].value
            value *= 1 if after.current_player() == mover else -1
        self.visits[move] += 1
        self.sums[move] += value
        return value


def search(state, evaluate, simulations, exploration, noise=None, noise_share=0.0):
    """Return the root's visits by move, and its mean value."""
    root = Node(state, evaluate)
    if noise is not None:
        total = sum(noise[move] for move in root.priors)
        for move, prior in root.priors.items():
            root.priors[move] = (1 - noise_share) * prior + noise_share * noise[move] / total
    values = [root.simulate(evaluate, exploration) for _ in range(simulations)]
    return root.visits, sum(values) / simulations
