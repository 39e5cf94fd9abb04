"""Networks for sets and graphs. No result depends on the order of elements, or on the padding.

Elements learn of each other through their mean and maximum (Deep Sets: Zaheer et al. 2017,
arXiv:1703.06114), and nodes also through their edges (Gilmer et al. 2017, arXiv:1704.01212). So
the cost is linear in the size of an observation, where that of attention would be quadratic.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from briskrl.networks.layers import one_hot, orthogonal
from briskrl.spaces.sets import SetLayout, Sets


class Elements(NamedTuple):
    """A batch of Sequences, as an encoder gets it. The padding comes last, and is 0."""

    values: Tensor  # (batch, capacity, width): an element's Boxes, and then its one-hot rows
    mask: Tensor  # (batch, capacity), true for an element


class Graph(NamedTuple):
    """A batch of Graphs, likewise."""

    nodes: Elements
    edges: Elements
    links: Tensor  # (batch, the edges' capacity, 2): the node that each leaves, and that it reaches


class EntitySizes(NamedTuple):
    """The config's keys of these names."""

    entity_size: int = 64
    graph_layers: int = 3


def read_sets(structure: Sets, observations: dict[str, Tensor]) -> Elements | Graph:
    elements = _read_set(structure.elements, observations)
    if structure.edges is None:
        return elements
    links = observations[structure.edges.links].long()
    return Graph(elements, _read_set(structure.edges, observations), links)


def _read_set(layout: SetLayout, observations: dict[str, Tensor]) -> Elements:
    mask = observations[layout.mask]
    pieces = [observations[layout.vector]] if layout.vector_size else []
    if layout.index_size:
        pieces.append(one_hot(observations[layout.index], layout.one_hot_size))
    if not pieces:  # edges with no values
        pieces.append(mask[:, :, None].float())
    return Elements(torch.where(mask[:, :, None], torch.cat(pieces, dim=2), 0), mask)


def _linear(inputs: int, outputs: int, gain: float = 1.0, bias: bool = True) -> nn.Linear:
    return orthogonal(nn.Linear(inputs, outputs, bias=bias), gain)


def pool(features: Tensor, mask: Tensor) -> Tensor:
    """Return the mean, the maximum and the log of the count: (batch, 2 * width + 1).

    Args:
        features: (batch, capacity, width), none negative, and 0 in the padding.
        mask: (batch, capacity, 1), as floats.
    """
    count = mask.sum(dim=1)
    means = features.sum(dim=1) / count.clamp(min=1)
    return torch.cat([means, features.amax(dim=1), (1 + count).log()], dim=1)


class Messages(nn.Module):
    """Gives each node what its neighbours send: half along the edges, and half against them."""

    def __init__(self, edge_width: int, width: int) -> None:
        super().__init__()
        self.half_width = width // 2
        self.from_nodes = _linear(width, 2 * self.half_width)
        self.from_edges = _linear(edge_width, 2 * self.half_width, bias=False)
        self.to_nodes = _linear(2 * self.half_width, width, bias=False)

    def forward(self, features: Tensor, graph: Graph) -> Tensor:
        mask, halves = graph.edges.mask[:, :, None].float(), []
        by_node = self.from_nodes(features).split(self.half_width, dim=2)
        by_edge = self.from_edges(graph.edges.values).split(self.half_width, dim=2)
        for way in (0, 1):
            sender, receiver = graph.links[:, :, way, None], graph.links[:, :, 1 - way, None]
            sent = by_node[way].gather(1, sender.expand(-1, -1, self.half_width)) + by_edge[way]
            received = torch.zeros_like(by_node[way], dtype=mask.dtype).scatter_add(
                1, receiver.expand(-1, -1, self.half_width), sent.relu() * mask
            )
            degree = torch.zeros_like(received[:, :, :1]).scatter_add(1, receiver, mask)
            # Between a sum, which grows with the graph, and a mean, which hides the degree.
            halves.append(received * degree.clamp(min=1).rsqrt())
        result: Tensor = self.to_nodes(torch.cat(halves, dim=2))
        return result


class ElementLayer(nn.Module):
    def __init__(self, width: int, edges: SetLayout | None) -> None:
        super().__init__()
        self.own, self.others = (
            _linear(width, width),
            _linear(2 * width + 1, width, 0.5, bias=False),
        )
        self.messages = Messages(max(1, edges.width), width) if edges else None

    def forward(self, features: Tensor, mask: Tensor, inputs: Elements | Graph) -> Tensor:
        total: Tensor = self.own(features) + self.others(pool(features, mask))[:, None]
        if self.messages:
            total = total + self.messages(features, inputs)
        return total.relu() * mask


class ElementNetwork(nn.Module):
    """Gives each element features: of itself, of the others, and of a context for them all."""

    def __init__(self, structure: Sets, context_size: int, sizes: EntitySizes) -> None:
        super().__init__()
        self.structure, width = structure, sizes.entity_size
        self.first = _linear(structure.elements.width, width)
        self.context = _linear(context_size, width, bias=False) if context_size else None
        count = sizes.graph_layers if structure.edges else 1
        self.layers = nn.ModuleList(ElementLayer(width, structure.edges) for _ in range(count))

    def forward(
        self, observations: dict[str, Tensor], context: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the features and the mask, as `pool` takes them."""
        inputs = read_sets(self.structure, observations)
        elements = inputs.nodes if isinstance(inputs, Graph) else inputs
        features, mask = self.first(elements.values), elements.mask[:, :, None].float()
        if self.context:
            features = features + self.context(context)[:, None]
        features = features.relu() * mask
        for layer in self.layers:
            features = layer(features, mask, inputs)
        return features, mask


class SetEncoder(nn.Module):
    """Turns a Sequence or a Graph into `size` features."""

    def __init__(self, structure: Sets, context_size: int, sizes: EntitySizes) -> None:
        super().__init__()
        self.critic_only, self.size = structure.critic_only, 2 * sizes.entity_size + 1
        self.elements = ElementNetwork(structure, context_size, sizes)

    def forward(self, observations: dict[str, Tensor], context: Tensor | None) -> Tensor:
        return pool(*self.elements(observations, context))


class Chooser(nn.Module):
    """Gives a logit for each element, (batch, capacity), in the context of the actor's outputs."""

    def __init__(self, structure: Sets, sizes: EntitySizes) -> None:
        super().__init__()
        self.elements = ElementNetwork(structure, sizes.entity_size, sizes)
        self.score = _linear(sizes.entity_size, 1, 0.01, bias=False)

    def forward(self, observations: dict[str, Tensor], context: Tensor) -> Tensor:
        logits: Tensor = self.score(self.elements(observations, context)[0])
        return logits.squeeze(2).float()
