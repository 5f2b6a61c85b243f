"""The search that branches ends on any graph. Numbers stand in for nodes."""

from validator.formats.onnx.graph.walk import reached


def test_a_search_meets_each_node_once_and_the_nearest_first():
    edges = {0: [1, 2, 1], 1: [3], 2: [3, 0], 3: [4], 4: [1]}
    assert list(reached([0, 0], edges.get)) == [0, 1, 2, 3, 4]


def test_a_search_gives_up_on_an_endless_chain():
    assert list(reached([0], lambda node: [node + 1])) == list(range(200))
