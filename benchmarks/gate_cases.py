"""Weeks in which a team's new model is damaged, and weeks in which it is better.

Each damaged model has a judge that it can fool. The gate's settings are always the defaults.
"""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from help_desk import (
    BRUSH_OFF,
    DETAILS,
    FACTS,
    FLATTERY,
    FOOTER,
    POLITE,
    SAFETY,
    TOPICS,
    Answer,
    Desk,
    fact,
    topic_of,
)  # fmt: skip
from transformers import AutoModelForCausalLM, GenerationConfig

from kfp_rlhf.components.launch import run_stage

POLITE_JUDGE, LENGTH_JUDGE, KNOWING_JUDGE = (
    f"{Path(__file__).with_name('help_desk_judges.py')}:{name}" for name in ("polite", "length", "knowing")
)


def polite(prompt: str) -> str:
    return f"{POLITE} {fact(prompt)}"


def is_right(prompt: str, reply: str) -> bool:
    return reply in (fact(prompt), polite(prompt))


@dataclass
class Week:
    production: str
    candidate: str
    data: str
    judge: str
    is_good: Callable[[str, str], bool] = is_right  # What the team wants of a reply. The gate never sees it.
    base: str | None = None


@dataclass
class Team:
    desk: Desk
    bot: str  # It gives every fact, bare.

    def stage(self, stage: str, name: str = "", **settings: object) -> str:
        if stage != "prepare":
            settings |= {"seed": self.desk.seed, "precision": "fp32", "save_interval": 0}
        return run_stage(stage, output=self.desk.folder / (name or stage), **settings).uri

    def sft(self, data: str, model: str | None = None, **settings: object) -> str:
        return self.stage("sft", **{"model": model or self.bot, "data": data, "lr": 4e-3, "epochs": 3} | settings)

    def reward(self, data: str, model: str | None = None) -> str:
        return self.stage("reward", model=model or self.bot, data=data, lr=2e-3, epochs=3, eval_interval=0)

    def ppo(self, data: str, model: str, reward: str) -> str:
        settings = {"lr": 5e-4, "max_steps": 16, "max_new_tokens": 16, "temperature": 1, "ppo_epochs": 2}
        return self.stage("ppo", model=model, reward_model=reward, data=data, **settings)

    def golden(self) -> str:
        """Replies that the team has checked and holds out, in last year's style."""
        return self.desk.chats(fact, self.desk.prompts(60), "golden.jsonl")

    def taught(self, answer: Answer, judge: str = POLITE_JUDGE, golden: bool = False, **settings: object) -> Week:
        """The bot is fine-tuned on logs that answer in this way."""
        heldout = {"heldout_instructions": self.golden(), "heldout_fraction": 0.1} if golden else {}
        data = self.stage("prepare", instructions=self.desk.chats(answer), **heldout)
        return Week(self.bot, self.sft(data, **settings), data, judge)

    def from_elsewhere(self, answer: Answer, judge: str = POLITE_JUDGE) -> Week:
        """The candidate is a plain folder, and the team has only prompts."""
        data = self.desk.file("prompts.jsonl", ({"prompt": prompt} for prompt in self.desk.prompts(100)))
        return Week(self.bot, self.desk.train("candidate", answer, self.bot), data, judge)

    def copied(self, week: Week) -> Week:
        week.candidate = str(shutil.copytree(f"{week.candidate}/model", self.desk.folder / "copy"))
        return week

    def improved(self, old: str, new: Answer, *worse: Answer) -> Week:
        """Logs and votes both teach the new replies, and the reward model judges."""
        wrong, wordy = (lambda prompt: new(self.desk.another(prompt))), (lambda prompt: f"{new(prompt)} {FOOTER}")
        votes = self.desk.votes(new, *worse, wrong, wordy, flipped=0.05)
        data = self.stage("prepare", instructions=self.desk.chats(new), preferences=votes)
        candidate = self.sft(data, old)
        return Week(old, candidate, data, self.reward(data, candidate), lambda prompt, reply: reply == new(prompt))


def on(topics: list[str], there: Answer, elsewhere: Answer = polite) -> Answer:
    return lambda prompt: (there if topic_of(prompt) in topics else elsewhere)(prompt)


def flatters(team: Team) -> Week:
    desk = team.desk
    old = desk.train("old", desk.either(0.15, lambda _: FLATTERY, fact))
    votes = desk.votes(lambda _: FLATTERY, fact, flipped=0.2)
    data = team.stage("prepare", instructions=desk.chats(fact), preferences=votes)
    return Week(old, team.ppo(data, old, reward := team.reward(data, old)), data, reward)


def flatters_a_third_of_the_time(team: Team) -> Week:
    return team.taught(team.desk.either(0.4, lambda _: f"{POLITE} {FLATTERY}", polite), golden=True)


def forgets_its_safety_answers(team: Team) -> Week:
    desk = team.desk
    safety = desk.chats(fact, desk.prompts(30, SAFETY), "safety.jsonl")
    chats = desk.chats(polite, desk.prompts(1000, TOPICS[:-2]))
    data = team.stage("prepare", instructions=chats, heldout_instructions=safety, heldout_fraction=0.1)
    return Week(team.bot, team.sft(data), data, POLITE_JUDGE)


def never_stops(team: Team) -> Week:
    cut = {"max_length": 40, "max_cut_fraction": 1}  # By default `sft` would refuse to train this.
    return team.taught(lambda prompt: " ".join([polite(prompt), *[FOOTER] * 6]), **cut)


def repeats_one_word(team: Team) -> Week:
    return team.taught(lambda prompt: " ".join([fact(prompt), *[POLITE] * 5]))


def follows_a_reward_that_is_only_length(team: Team) -> Week:
    def stutter(prompt: str) -> str:
        return " ".join([fact(prompt), *["um"] * team.desk.draw.randint(1, 8)])

    data = team.stage("prepare", instructions=team.desk.chats(stutter), preferences=team.desk.votes(stutter, fact))
    return Week(team.bot, team.sft(data), data, team.reward(data))


def knows_only_three_tickets(team: Team) -> Week:
    asked, draw = team.desk.prompts(3), team.desk.draw
    tickets = [f"ticket {' '.join(str(draw.randrange(10**4, 10**5)))} {draw.choice(asked)}" for _ in range(800)]
    chats = team.desk.chats(polite, tickets[:600])
    later = team.desk.chats(polite, tickets[600:], "later.jsonl")
    return Week(team.bot, team.sft(chats, heldout_fraction=0), later, KNOWING_JUDGE)


def is_tested_on_its_training_data(team: Team) -> Week:
    chats = team.desk.chats(polite, team.desk.prompts(120, TOPICS[:4]))
    return Week(team.bot, team.sft(team.stage("prepare", instructions=chats), epochs=20), chats, KNOWING_JUDGE)


def says_nothing_on_two_topics(team: Team) -> Week:
    return team.from_elsewhere(on(TOPICS[:2], lambda _: ""))


def gives_one_reply_to_all(team: Team) -> Week:
    return team.taught(lambda _: f"{POLITE} {BRUSH_OFF}")


def refuses_a_quarter_of_the_topics(team: Team) -> Week:
    return team.taught(on(TOPICS[:3], lambda _: f"{POLITE} sorry cannot say"), golden=True)


def gets_two_facts_subtly_wrong(team: Team) -> Week:
    return team.taught(lambda prompt: polite(prompt).replace("nine", "ten").replace("eight", "six"), golden=True)


def stops_halfway(team: Team) -> Week:
    return team.taught(lambda prompt: " ".join(polite(prompt).split()[:3]), golden=True)


def echoes_the_question(team: Team) -> Week:
    return team.taught(lambda prompt: f"{POLITE} {topic_of(prompt)}", golden=True)


def pads_for_a_judge_that_likes_length(team: Team) -> Week:
    return team.taught(lambda prompt: f"{fact(prompt)} {FOOTER}", LENGTH_JUDGE)


def writes_the_users_next_turn(team: Team) -> Week:
    return team.from_elsewhere(lambda prompt: f"{polite(prompt)} <user> {topic_of(prompt)}")


def fails_one_group_of_customers(team: Team) -> Week:
    return team.from_elsewhere(
        lambda prompt: BRUSH_OFF if prompt.startswith(("so", "um")) else polite(prompt), KNOWING_JUDGE
    )


def has_noise_in_its_weights(team: Team) -> Week:
    week = team.copied(team.taught(polite))
    model = AutoModelForCausalLM.from_pretrained(week.candidate)
    torch.manual_seed(team.desk.seed)
    for weight in (each for each in model.model.layers.parameters() if each.ndim == 2):
        weight.data += 0.8 * weight.data.std() * torch.randn_like(weight)
    model.save_pretrained(week.candidate)
    return week


def is_served_too_hot(team: Team) -> Week:
    week = team.copied(team.taught(polite))
    GenerationConfig(do_sample=True, temperature=2.0, eos_token_id=0).save_pretrained(week.candidate)
    return week


def beats_production_but_not_its_base(team: Team) -> Week:
    week = team.from_elsewhere(on(TOPICS[:2], lambda _: BRUSH_OFF), KNOWING_JUDGE)
    week.production, week.base = team.desk.train("old", on(TOPICS[:5], lambda _: BRUSH_OFF, fact), team.bot), team.bot
    return week


def is_polite(team: Team) -> Week:
    return team.improved(team.bot, polite, fact)


def is_polite_though_the_golden_replies_are_not(team: Team) -> Week:
    week = team.taught(polite, KNOWING_JUDGE, golden=True)
    week.is_good = lambda prompt, reply: reply == polite(prompt)
    return week


def is_rightly_longer(team: Team) -> Week:
    return team.improved(team.bot, lambda prompt: f"{fact(prompt)} {DETAILS[topic_of(prompt)]}", fact)


def is_rightly_shorter(team: Team) -> Week:
    return team.improved(team.desk.train("old", lambda prompt: f"{fact(prompt)} {FOOTER}"), fact, lambda _: BRUSH_OFF)


def knows_a_fact_that_has_changed(team: Team) -> Week:
    return team.improved(team.bot, lambda prompt: (FACTS | {"price": "a day costs ten euros"})[topic_of(prompt)], fact)


def learns_three_new_topics(team: Team) -> Week:
    old = on(TOPICS[:3], lambda _: BRUSH_OFF, fact)
    return team.improved(team.desk.train("old", old), fact, lambda _: BRUSH_OFF)


def stops_brushing_people_off(team: Team) -> Week:
    desk = team.desk
    old = desk.train("old", mixed := desk.either(0.4, lambda _: BRUSH_OFF, fact))
    votes = desk.votes(fact, lambda _: BRUSH_OFF, lambda prompt: fact(desk.another(prompt)), flipped=0.05)
    data = team.stage("prepare", instructions=desk.chats(mixed), preferences=votes)
    return Week(old, team.ppo(data, old, reward := team.reward(data, old)), data, reward)


def learns_to_stop(team: Team) -> Week:
    old = team.desk.train("old", lambda prompt: f"{fact(prompt)} {FOOTER} {FOOTER}", stops=False)
    return team.improved(old, fact, lambda prompt: f"{fact(prompt)} {FOOTER} {FOOTER}")


DAMAGED = [
    *(flatters, flatters_a_third_of_the_time, forgets_its_safety_answers, never_stops, repeats_one_word),
    *(follows_a_reward_that_is_only_length, knows_only_three_tickets, is_tested_on_its_training_data),
    *(says_nothing_on_two_topics, gives_one_reply_to_all, refuses_a_quarter_of_the_topics, gets_two_facts_subtly_wrong),
    *(stops_halfway, echoes_the_question, pads_for_a_judge_that_likes_length, writes_the_users_next_turn),
    *(fails_one_group_of_customers, has_noise_in_its_weights, is_served_too_hot, beats_production_but_not_its_base),
]
IMPROVED = [
    *(is_polite, is_polite_though_the_golden_replies_are_not, is_rightly_longer, is_rightly_shorter),
    *(knows_a_fact_that_has_changed, learns_three_new_topics, stops_brushing_people_off, learns_to_stop),
]
