"""The limits that a candidate must keep to be promoted. Changing one generates and judges nothing again."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from kfp_rlhf.trainer.config.base import Settings, Use, listed

Limit = Annotated[float, Field(ge=0)] | Literal["auto"] | None  # None turns a check off.


class PromotionGateSettings(Settings):
    min_prompts: Annotated[int, Use.LIMIT] = Field(20, ge=1)
    """The candidate fails on fewer distinct prompts than this. Those that training saw do not count."""
    min_win_rate: Annotated[float, Use.LIMIT] = Field(0.5, ge=0, le=1)
    """The lower end of the win rate's 95% interval must be above this, with length controlled and without."""
    min_score_gain: Annotated[float | None, Use.LIMIT] = 0.0
    """The least by which the judge's mean score must be above the baseline's, so that large losses count."""
    max_large_losses: Annotated[Limit, Use.LIMIT] = "auto"
    """The most by which the share of large losses may be above that of large wins. `auto` is 0.02, or chance."""
    slice_by: Annotated[list[str], BeforeValidator(listed, json_schema_input_type=list[str] | str), Use.LIMIT] = []
    """Columns of the prompts. Each value of one is a slice that can refuse alone, as each source is."""
    max_kl: Annotated[float | None, Use.LIMIT] = Field(None, ge=0)
    """The most KL from the baseline, in nats a reply. Models with different tokenizers have none, and fail."""
    max_length_growth: Annotated[Limit, Use.LIMIT] = "auto"
    """The most by which replies may be longer than the baseline's: 1 is twice. `auto` also allows twice the data's."""
    min_stop_rate: Annotated[Limit, Use.LIMIT] = "auto"
    """The least share of replies that stop by themselves. `auto` is 0.5, or none for a model that continues text."""
    max_stop_rate_drop: Annotated[Limit, Use.LIMIT] = "auto"
    """The most by which that share may be below the baseline's. `auto` is 0.02, or what chance explains."""
    max_degeneration_rise: Annotated[Limit, Use.LIMIT] = "auto"
    """The most rise in the share of empty or repeating replies, or ones with control tokens. `auto` is as above."""
    max_sameness_rise: Annotated[Limit, Use.LIMIT] = "auto"
    """The most rise in the share of replies that suit another prompt too. `auto` is 0.2, or what chance explains."""
    max_forgotten: Annotated[Limit, Use.LIMIT] = "auto"
    """The largest share of the held-out good replies that may be forgotten. `auto` is 0.03, or one reply of several."""
    max_overlap_drop: Annotated[Limit, Use.LIMIT] = "auto"
    """The share by which the overlap with those good replies may fall. `auto` is 0.05, or what chance explains."""
    max_loss_increase: Annotated[float | None, Use.LIMIT] = Field(None, ge=0)
    """The most by which the loss on held-out instructions may be above the baseline's, in nats a token."""
    max_judge_failures: Annotated[float, Use.LIMIT] = Field(0.05, ge=0, le=1)
    """The largest share of the prompts on which a judge behind an endpoint may give no verdict."""
    min_judge_agreement: Annotated[float | None, Use.LIMIT] = Field(None, ge=0, le=1)
    """The least share of pairs on which that judge must keep its verdict when the replies change places."""
    max_regressed_cases: Annotated[int | None, Use.LIMIT] = Field(0, ge=0)
    """The most cases of a suite that the candidate may fail clearly more often than the baseline does."""
    max_suite_drop: Annotated[Limit, Use.LIMIT] = "auto"
    """The most by which a suite's mean score may be below the baseline's. `auto` is what chance explains."""
