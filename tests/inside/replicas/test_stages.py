import random

from tflaunch.inside.replicas.stages import Node, stages_of


def test_a_step_is_two_programs_and_the_optimizers_state_is_read_in_the_second():
    weights, state, forward, backward, exchange, update, count = range(7)
    nodes = [
        Node("a", []),
        Node("a", []),
        Node("a", [weights], reads_batch=True),
        Node("a", [forward]),
        Node(None, [backward]),
        Node("a", [exchange, state]),
        Node("a", []),
    ]
    stages = stages_of(nodes)
    assert {stages[each] for each in (weights, forward, backward)} == {0}
    assert {stages[each] for each in (state, update, count)} == {1}


def test_no_path_leaves_a_program_and_comes_back():
    draws = random.Random(0)
    for _ in range(300):
        nodes = []
        for place in range(30):
            after = draws.sample(range(place), min(place, draws.randrange(3)))
            nodes.append(Node(draws.choice(["a", "a", "b", None]), after, draws.random() < 0.1))
        stages = stages_of(nodes)
        programs = [
            (node.owner, stage) if node.owner else at
            for at, (node, stage) in enumerate(zip(nodes, stages, strict=True))
        ]
        # For each node, the programs that a path to it has left.
        left = []
        for place, node in enumerate(nodes):
            left.append(set().union(*(left[each] | ({programs[each]} - {programs[place]}) for each in node.after)))
            assert programs[place] not in left[place]
            assert all(stages[each] <= stages[place] for each in node.after)
