from kfp_rlhf.components.summary import headline


def test_a_figure_that_rounds_to_zero_has_no_sign():
    metrics = {"reward_before": -0.001, "reward": -0.25, "kl": -4e-8, "stop_rate": 1.0}
    assert headline("ppo", metrics) == "reward 0.00 -> -0.25; KL 0.00 nats; 100% stop"
