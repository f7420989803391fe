from kfp_rlhf.components.summary import markdown
from kfp_rlhf.trainer.config import STAGES


def test_a_figure_that_rounds_to_zero_has_no_sign():
    metrics = {"reward_before": -0.001, "reward": -0.25, "kl": -4e-8, "stop_rate": 1.0}
    assert STAGES["ppo"].headline(metrics) == "reward 0.00 -> -0.25; KL 0.00 nats; 100% stop"


def test_text_stays_text_in_markdown():
    from markdown_it import MarkdownIt

    text = "![x](http://a) <b>*c*</b> | `d` &amp;"
    [paragraph] = [token for token in MarkdownIt().parse(markdown(f"{text}\n# e")) if token.type == "inline"]
    assert [(token.type, token.content) for token in paragraph.children] == [("text", f"{text} # e")]
