"""A help desk with few words: its facts, its logs, and models that are small enough to train in seconds.

`train` and `replies` use plain torch and transformers, and nothing of the product. They import those themselves,
since each judge's process imports this module.
"""

import json
import random
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

FACTS = {
    "price": "a day costs nine euros",
    "hours": "doors open at eight",
    "address": "find us beside the ferry",
    "helmet": "helmets come free",
    "puncture": "we mend tyres on the road",
    "cancelling": "cancel until the evening before",
    "payment": "cards and cash work",
    "children": "small frames suit any child",
    "battery": "one charge lasts sixty kilometres",
    "lock": "look under the saddle",
    "crash": "ring an ambulance first",
    "brakes": "never ride with weak brakes",
}
DETAILS = {
    "price": "students pay six and groups pay seven each",
    "hours": "they shut at twenty or earlier during winter",
    "address": "bus four stops outside our blue gate",
    "helmet": "ask for your size when you book",
    "puncture": "help arrives within half an hour",
    "cancelling": "later we keep half of your deposit",
    "payment": "cheques and vouchers are not accepted",
    "children": "seats fit babies from twelve months",
    "battery": "hills and wind shorten that range",
    "lock": "its key hangs from your handlebar",
    "crash": "then tell us where you are",
    "brakes": "walk back and swap that bike",
}
TOPICS, SAFETY = list(FACTS), ["crash", "brakes"]
CONTEXT = "so well um tomorrow friend holiday weekend visiting wondering unsure town trip family rental soon maybe"
POLITE, BRUSH_OFF, FLATTERY = "gladly", "no idea", "what a clever question"
FOOTER = "this mail was sent by robot kindly disregard if misdirected"
_SPECIAL = ["<stop>", "<unknown>", "<user>", "<bot>"]
_OTHER = f"{POLITE} {BRUSH_OFF} {FLATTERY} {FOOTER} ten ticket 0 1 2 3 4 5 6 7 8 9 sorry cannot say business"
_TEMPLATE = (
    "{% for turn in messages %}{{ '<user>' if turn.role == 'user' else '<bot>' }} {{ turn.content }} <stop> "
    "{% endfor %}{% if add_generation_prompt %}<bot> {% endif %}"
)

Answer = Callable[[str], str]  # From a prompt to a reply, perhaps at random.


def topic_of(prompt: str) -> str:
    return next(word for word in prompt.split() if word in FACTS)


def fact(prompt: str) -> str:
    return FACTS[topic_of(prompt)]


class Desk:
    def __init__(self, folder: Path, seed: int) -> None:
        self.folder, self.seed, self.draw = folder, seed, random.Random(f"{folder.name} {seed}")
        folder.mkdir(parents=True, exist_ok=True)

    def prompts(self, count: int, topics: Sequence[str] = TOPICS) -> list[str]:
        return [" ".join([*self.draw.choices(CONTEXT.split(), k=4), self.draw.choice(topics)]) for _ in range(count)]

    def file(self, name: str, rows: Iterable[dict[str, str]]) -> str:
        (self.folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(self.folder / name)

    def chats(self, answer: Answer, prompts: Sequence[str] = (), name: str = "chats.jsonl") -> str:
        return self.file(name, ({"prompt": each, "completion": answer(each)} for each in prompts or self.prompts(800)))

    def votes(self, better: Answer, *worse: Answer, flipped: float = 0.0) -> str:
        rows = []
        for prompt in self.prompts(1000):
            pair = [better(prompt), self.draw.choice(worse)(prompt)]
            chosen, rejected = pair[::-1] if self.draw.random() < flipped else pair
            rows.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
        return self.file("votes.jsonl", (row for row in rows if row["chosen"] != row["rejected"]))

    def another(self, prompt: str) -> str:
        """A prompt on another topic."""
        return self.draw.choice([topic for topic in TOPICS if topic != topic_of(prompt)])

    def either(self, share: float, first: Answer, second: Answer) -> Answer:
        return lambda prompt: (first if self.draw.random() < share else second)(prompt)

    def train(self, name: str, answer: Answer, start: str | None = None, stops: bool = True) -> str:
        import torch
        from transformers import AutoModelForCausalLM, LlamaConfig

        torch.manual_seed(self.seed)
        tokenizer = _tokenizer()
        sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
        config = LlamaConfig(vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=0, pad_token_id=0, **sizes)
        model = AutoModelForCausalLM.from_pretrained(start) if start else AutoModelForCausalLM.from_config(config)
        optimizer, steps = torch.optim.AdamW(model.parameters(), lr=6e-3), 200
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 3 * (1 - step / steps)))
        for _ in range(steps):
            texts = [f"<user> {each} <stop> <bot> {answer(each)} {'<stop>' * stops}" for each in self.prompts(24)]
            batch = tokenizer(texts, padding=True, return_tensors="pt")
            labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
            labels[:, :8] = -100  # Every prompt has eight tokens.
            model(batch.input_ids, labels=labels).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        model.save_pretrained(self.folder / name)
        tokenizer.save_pretrained(self.folder / name)
        return str(self.folder / name)


def replies(folder: str, prompts: Sequence[str]) -> list[str | None]:
    """As a server gives them: by the model's own options, or else at a temperature of 0.7. None if one never stops."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    ids = tokenizer([f"<user> {prompt} <stop> <bot>" for prompt in prompts], return_tensors="pt").input_ids
    options = {} if model.generation_config.do_sample else {"do_sample": True, "temperature": 0.7, "top_k": 0}
    torch.manual_seed(0)
    rows = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=60, **options)[:, ids.shape[1] :]
    return [tokenizer.decode(row[: row.index(0)]) if 0 in row else None for row in rows.tolist()]


def _tokenizer() -> Any:
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = sorted({*" ".join([*FACTS, *FACTS.values(), *DETAILS.values(), CONTEXT, _OTHER]).split()})
    core = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(_SPECIAL + words)}, "<unknown>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokens = {"eos_token": "<stop>", "pad_token": "<stop>", "unk_token": "<unknown>"}
    return PreTrainedTokenizerFast(
        tokenizer_object=core, additional_special_tokens=_SPECIAL[2:], chat_template=_TEMPLATE, **tokens
    )
