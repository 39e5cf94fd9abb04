"""No result depends on the order of elements, or on the padding."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from briskrl import Agent, Elements, Graph
from briskrl.networks.normalizers import merge_observations
from briskrl.spaces.layout import Encoding, Layout
from tests.sets.tasks import MIXED, Queue, observations_of

OBSERVATIONS = observations_of(Queue(), 40)


def agent_for(encoder="auto", **encoding):
    torch.manual_seed(0)
    layout = Layout(MIXED, spaces.Discrete(5), Encoding(ignore_keys=(), **encoding))
    agent = Agent(layout, encoder=encoder, entity_size=8)
    for parameter in agent.parameters():  # the last layers start near 0
        parameter.data.normal_(0, 0.4)
    merge_observations(agent, fields_of(layout, OBSERVATIONS).__getitem__)
    return agent


def fields_of(layout, observations):
    fields = layout.observations.allocate(len(observations))
    for row, each in enumerate(observations):
        layout.observations.write(fields, row, each)
        if layout.choosing:
            fields["mask"][row] = layout.choosing.mask_for(fields, row, None)
    return fields


@torch.no_grad()
def outputs(agent, fields):
    tensors, count = {k: torch.from_numpy(x) for k, x in fields.items()}, len(fields["vector"])
    policy, values, _ = agent(tensors, torch.zeros(count, 0), torch.ones(count, dtype=torch.bool))
    return policy.heads[0].exp().numpy(), values.numpy()


def shuffled(observation, generator):
    """Return it in another order, and the old place of each job and of each node."""
    jobs, (nodes, edges, links) = observation["jobs"], observation["net"]
    order = {"jobs": generator.permutation(len(jobs)), "net": generator.permutation(len(nodes))}
    if links is not None:
        of_edges = generator.permutation(len(links))
        edges, links = edges[of_edges], np.argsort(order["net"])[links[of_edges]]
    net = spaces.GraphInstance(nodes[order["net"]], edges, links)
    return observation | {"jobs": [jobs[each] for each in order["jobs"]], "net": net}, order


@pytest.mark.parametrize("choose_from", [None, "jobs", "net"])
def test_the_order_does_not_matter(choose_from):
    agent, generator = agent_for(choose_from=choose_from), np.random.default_rng(0)
    others, orders = zip(*(shuffled(each, generator) for each in OBSERVATIONS), strict=True)
    chances, values = outputs(agent, fields_of(agent.layout, OBSERVATIONS))
    found, found_values = outputs(agent, fields_of(agent.layout, others))
    assert values.std() > 0.01 and chances.std(axis=0).max() > 0.01
    for row, order in enumerate(orders if choose_from else ()):
        chances[row, : len(order[choose_from])] = chances[row, order[choose_from]]
    np.testing.assert_allclose(found, chances, atol=1e-4)
    np.testing.assert_allclose(found_values, values, atol=1e-4)


@pytest.mark.parametrize("choose_from", [None, "jobs", "net"])
def test_neither_the_size_of_the_padding_nor_its_contents_matter(choose_from):
    agent, generator = agent_for(choose_from=choose_from), np.random.default_rng(0)
    chances, values = outputs(agent, fields_of(agent.layout, OBSERVATIONS))
    larger = agent.layout.with_capacities({"jobs": 13, "net.nodes": 21, "net.edges": 9})
    fields = fields_of(larger, OBSERVATIONS)
    for each in larger.observations.sets:
        for name in each.fields.keys() - {each.mask}:
            junk = generator.integers(2, size=fields[name].shape)
            junk = junk * np.nan if name == each.vector else junk
            fields[name][~fields[each.mask]] = junk[~fields[each.mask]]
    found, found_values = outputs(agent, fields)
    np.testing.assert_allclose(found[:, : chances.shape[1]], chances, atol=1e-5)
    np.testing.assert_allclose(found_values, values, atol=1e-5)


def test_the_direction_and_the_values_of_edges_matter():
    agent, nodes = agent_for(), np.eye(3, dtype="f4")
    graphs = [([0], [[0, 1]]), ([0], [[1, 0]]), ([1], [[0, 1]]), (None, None)]
    given = [OBSERVATIONS[0] | {"net": spaces.GraphInstance(nodes, *each)} for each in graphs]
    assert len(set(outputs(agent, fields_of(agent.layout, given))[1].round(5))) == 4


def test_normalisers_see_only_real_elements():
    of_jobs, of_nodes = agent_for().set_normalizers
    sizes = np.array([job["size"] for each in OBSERVATIONS for job in each["jobs"]])
    nodes = np.concatenate([each["net"].nodes for each in OBSERVATIONS])
    for normalizer, real in ((of_jobs, sizes), (of_nodes, nodes)):
        assert normalizer.count == len(real)
        np.testing.assert_allclose(normalizer.mean, real.mean(axis=0), atol=1e-6)
        np.testing.assert_allclose(normalizer.variance, real.var(axis=0), atol=1e-6)


class Own(torch.nn.Module):
    def forward(self, inputs):
        self.seen = inputs
        return inputs["jobs"].values.sum(dim=1)


def test_an_encoder_of_the_users_gets_the_values_and_the_masks():
    agent = agent_for(Own())
    outputs(agent, fields_of(agent.layout, OBSERVATIONS))
    jobs, net = (agent.encoder.module.seen[key] for key in ("jobs", "net"))
    assert isinstance(jobs, Elements) and isinstance(net, Graph)
    assert jobs.mask.sum(dim=1).tolist() == [len(each["jobs"]) for each in OBSERVATIONS]
    assert jobs.values.shape == (40, 8, 2 + 3) and not jobs.values[~jobs.mask].any()
    assert abs(jobs.values[jobs.mask][:, :2].mean()) < 1e-5
    assert net.links.shape == (40, 8, 2) and net.edges.values.shape == (40, 8, 2)


@pytest.mark.parametrize("encoder", ["auto", Own])
def test_a_set_may_be_shown_only_to_the_critic(encoder):
    agent = agent_for(encoder, critic_only_keys=["net"])
    changed = [each | {"net": OBSERVATIONS[-1]["net"]} for each in OBSERVATIONS]
    before, after = (outputs(agent, fields_of(agent.layout, x)) for x in (OBSERVATIONS, changed))
    assert np.array_equal(before[0], after[0]) and not np.allclose(before[1], after[1])
