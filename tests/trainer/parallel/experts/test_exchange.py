from kfp_rlhf.trainer.parallel import World
from kfp_rlhf.trainer.parallel.experts.exchange import addresses


def test_an_address_names_the_place_in_a_node_then_the_node_then_the_slot_on_the_rank():
    inside, between = World(0, 2, None), World(0, 3, None)  # Three nodes of two ranks, each with four slots.
    expected = [(place * 3 + node) * 4 + slot for node in range(3) for place in range(2) for slot in range(4)]
    assert addresses(24, [inside, between]).tolist() == expected
    assert addresses(24, [World(0, 6, None)]).tolist() == list(range(24))
