"""What a prompt asks, without the greetings, names and ticket numbers that make one question look like many.

It knows those mostly by their English words, and it takes a paraphrase for another question.
"""

import re

from kfp_rlhf.trainer.data.records import Conversation
from kfp_rlhf.trainer.data.shapes.turns import normalised, single_spaced

_READ = 1 << 12  # Characters. A longer prompt is a document, and is taken as it is.
_TAIL = 60  # Characters. A closing is within them.
_NAME = r"(?-i:(?:(?:Mr|Mrs|Ms|Dr)\.? )?[A-ZÀ-Þ][a-zß-ž'-]+(?: [A-ZÀ-Þ][a-zß-ž'-]+)?)"
_HELLO = (
    r"hi|hiya|hello|hey|howdy|greetings|dear|good (?:morning|afternoon|evening|day)"
    r"|hallo|guten (?:morgen|tag|abend)|bonjour|salut|hola|buenos días|ciao|olá"
)
_THANKS = (
    r"(?:many )?thanks(?: a lot| in advance| so much)?|thank you(?: in advance| so much| very much)?|thx|cheers"
    r"|(?:best |kind )?regards|best(?=,)|sincerely|bye|please|danke|merci|gracias"
)
_END = r"(?= ?[,.!:;—-]| and |$)"
_OPENING = re.compile(
    rf"(?:(?:(?:{_HELLO})\b(?: (?:there|again|all|everyone|team|support)\b)*(?: {_NAME}{_END})?"
    rf"|my name is (?:{_NAME}{_END}|[^\W\d]+)(?: and)?|(?:i am|i['\u2019]m|this is|it['\u2019]s) {_NAME}{_END}(?: and)?"
    rf"|{_NAME} here{_END}|(?:a )?quick question|one (?:more )?thing{_END}|sorry to bother you|excuse me|please)\b"
    r"[ ,.!:;—-]*)+",
    re.IGNORECASE,
)
_CLOSING = re.compile(
    rf"(?:[ ,]+(?:{_THANKS})\b(?:[ ,.!-]+{_NAME})?[.!]*"
    rf"|(?<=[.?!]) (?:--? ?|— ?|my name is |i am |i['\u2019]m ){_NAME}[.!]*)+$|,? please(?=\?$)",
    re.IGNORECASE,
)
_ABOUT = r"(?:\b(?:re|regarding|about|for|on|with):? )?(?:\b(?:my|our|the) )?(?:\bsupport )?"
_NUMBER = r"\.?(?: (?:number|no|nr|id)\b\.?)?(?: is)?[ :#-]{0,3}(?:[a-z]{1,5}-?)?"
_BEFORE_A_NUMBER = "ticket|case|ref|incident|id|order|invoice|account|booking|request|issue|customer"
_TICKET = re.compile(
    r"(?:\b|(?=[(\[#]))"  # It starts nowhere else, and saying so first saves most of the search.
    rf"[(\[]?{_ABOUT}(?:\b(?:ticket|case|ref|reference|incident|id){_NUMBER}\d(?:[ -]?\d)*[a-z]?\b"
    rf"|\b(?:order|invoice|account|booking|request|issue|customer){_NUMBER}\d{{3}}[\d-]*\b"
    r"|#\d+\b|\b[a-z]{2,5}-\d{3}[\d-]*\b|(?<=^\[)\d{3,}(?=\])|^\d{3,}(?=: ))[)\]]?:?",
    re.IGNORECASE,
)
# Those patterns are slow, so each is tried only on a text in lower case that has one of these signs of it.
_MAY_BE_TICKET = re.compile(rf"(?:{_BEFORE_A_NUMBER})\D{{0,32}}\d|#\d|-\d{{3}}")
_NO_DIGITS = " etaoinshrdlcumwfgypbvkjxqz.,?!'"
_LEADING_NUMBER = re.compile(r"\[?\d{3,}[\]:]")
_MAY_CLOSE = re.compile(r"thank|thx|cheers|regards|best|sincerely|bye|please|danke|merci|gracias|\. |\? |! ")
_NO_QUESTION = re.compile(
    r"(?:/?start|help(?: me)?|i (?:have|got) a question|i need (?:some )?help|(?:can|could) you help(?: me)?"
    r"|(?:is )?any(?:one|body) there|are you there|how are you)?[ .,!?]*",
    re.IGNORECASE,
)
_WORD = re.compile(r"""\w+|[^\w\s.,!?:;'"]""")
_SENTENCE_END = re.compile(r"(?<=[.!?:]) |(?<=[\u3002\uff01\uff1f])")
# What may be a ticket number or a name, or else may be the point of the question.
_VARIABLE = re.compile(
    r"\b[a-z]*\d(?:[ -]?\d){2,}\w*|(?<=\w )[A-ZÀ-Þ]\w+|(?<=, )[A-ZÀ-Þ]\w+|^\w+(?= here\b)"
    r"|\b(?:i am|i'm|this is|from|thanks|regards|dear),? \w+"
)


def question(conversation: Conversation) -> str | None:
    """The first user turn that asks anything, bare. None if there is no user turn."""
    first = None
    for turn in conversation:
        if turn["role"] == "user":
            if not _NO_QUESTION.fullmatch(bare := _bare(turn["content"])):
                return bare
            first = bare or turn["content"] if first is None else first
    return first


def wording(text: str) -> str:
    """A text without its differences of case, spacing and punctuation."""
    return " ".join(_WORD.findall(normalised(text)))


def pattern(asked: str) -> str:
    """A question's main sentence, with blanks for what may be a name or a ticket number.

    Questions with one pattern may differ, as sums do. Only their answers tell.
    """
    main = max(_SENTENCE_END.split(asked), key=lambda sentence: (sentence.endswith("?"), len(sentence)))
    return wording(_VARIABLE.sub("_", main if 3 * len(main) >= len(asked) else asked))


def _bare(text: str) -> str:
    """Text that has nothing to remove comes back as it is, but for its spacing."""
    if len(text) > _READ:
        return text
    text = bare = single_spaced(text)
    if _may_have_ticket(bare) and (without := _TICKET.sub("", bare)) != bare:
        bare = without.lstrip(" ,.:;—-")
    if opening := _OPENING.match(bare):
        bare = bare[opening.end() :]
    if _MAY_CLOSE.search(bare[-_TAIL - 1 :].lower()) and (closing := _CLOSING.search(bare, max(0, len(bare) - _TAIL))):
        bare = bare[: closing.start()] + bare[closing.end() :]
    if bare == text:
        return text
    return re.sub(r"(?<=[.?!]) \.$|[ ,]+(?=[.?!])| (?= )", "", bare).strip(" ,:;—-")


def _may_have_ticket(text: str) -> bool:
    through_digits = text.lower().rstrip(_NO_DIGITS)
    return bool(through_digits and (_MAY_BE_TICKET.search(through_digits) or _LEADING_NUMBER.match(text)))
