"""From users' files to packed batches. Only `batch` needs torch, and the types below need no other package."""

from kfp_rlhf.trainer.data.records import Conversation, Message, PromptRow, Record, Unusable
from kfp_rlhf.trainer.data.samples import Comparison, Example, Prompt, count_cut
