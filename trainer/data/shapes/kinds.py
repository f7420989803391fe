"""Make a record of each kind from a reading, or say why it gives none."""

from kfp_rlhf.trainer.data.records import Conversation, Record, Unusable
from kfp_rlhf.trainer.data.shapes.readings import Reading


def prompt_of(conversation: Conversation) -> Conversation:
    return conversation[:-1] if conversation and conversation[-1]["role"] == "assistant" else conversation


def _as_prompt(reading: Reading) -> Record:
    prompt = prompt_of(reading.conversation)
    _check_prompt(prompt)
    if not prompt:
        raise Unusable("empty_prompt")
    return {"prompt": prompt}


def _as_instruction(reading: Reading) -> Record:
    _check_reply(reading.conversation)
    _check_prompt(reading.conversation[:-1])
    return {"messages": reading.conversation}


def _as_preference(reading: Reading) -> Record:
    chosen, rejected = reading.conversation, reading.rejected or []
    _check_reply(chosen)
    _check_reply(rejected)
    prompt = chosen[:-1]
    if prompt != rejected[:-1]:
        raise Unusable("different_prompts")
    if chosen[-1] == rejected[-1]:
        raise Unusable("identical_sides")
    _check_prompt(prompt)
    return {"prompt": prompt, "chosen": chosen[-1:], "rejected": rejected[-1:]}


RECORDS = {"prompts": _as_prompt, "instructions": _as_instruction, "preferences": _as_preference}


def _check_reply(conversation: Conversation) -> None:
    if not conversation or conversation[-1]["role"] != "assistant" or not conversation[-1]["content"].strip():
        raise Unusable("empty_reply")


def _check_prompt(prompt: Conversation) -> None:
    """A prompt is empty, or else an optional system turn and turns that alternate from the user to the user."""
    if not prompt or (len(prompt) == 1 and prompt[0]["role"] == "user" and prompt[0]["content"].strip()):
        return
    roles = [turn["role"] for turn in (prompt[1:] if prompt[0]["role"] == "system" else prompt)]
    if not roles:
        raise Unusable("empty_prompt")
    if roles != ["user", "assistant"] * (len(roles) // 2) + ["user"]:
        raise Unusable("turns_do_not_alternate")
    for turn in prompt:
        if not turn["content"].strip():
            raise Unusable("empty_turn")
