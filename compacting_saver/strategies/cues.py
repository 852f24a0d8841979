"""Guesses at what a sentence is: a rule, a correction, a fact of the speaker's own, or news of trouble.

A guess only decides what is kept when room is short. It never changes what a quotation says.
"""

import re
from collections.abc import Callable

from ..plan.words import COMMON

type Cue = Callable[[str], bool]


def _any(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


def _cue(phrases: list[str], *others: str) -> Cue:
    """A test for `phrases`, which only match at the start of a word, or for the `others`, which match anywhere.

    Write them in lower case. The text is put after ": ", so that a pattern needs no `^` or `\\b` in front, and can be
    searched for by its first character. That is several times as fast, and a digest spends much of its time here.
    """
    patterns = [*map(re.compile, [rf"\W(?:{'|'.join(phrases)})", *others])]

    def matches(text: str) -> bool:
        text = ": " + text.replace("İ", "I").lower()  # whose lower case would be two characters
        return any(pattern.search(text) for pattern in patterns)

    return matches


_CORRECTIONS = [
    r"instead\b|no longer\b|any ?more\b|i meant|i was wrong|scratch that|make that|after all|never mind",
    r"second thought|changed?( of| my)? (plan|mind)|you (can|may) (now|\w+ .{0,40}(now|again))\b",
]
_OTHER_CORRECTIONS = (
    r": (actually|correction|sorry,|no,|wait\b|stop\b|forget|ignore|cancel)",
    "其实|更正|说错|改成|不用|訂正|やっぱり",
)
_ORDER = r"((never|always|avoid|only (ever|use))\b|do ?n[o'’]t\b(?! (worry|know|think|hesitate)))"
_REMINDER = r"(remember( that|:| to)|keep in mind|make sure|whenever |every time |(reply|answer|respond) (only )?in )"

is_correction = _cue(_CORRECTIONS, *_OTHER_CORRECTIONS)

is_rule = _cue(
    [
        *_CORRECTIONS,
        r"(?:before|after) (each|every|any|you)\b|(?:ask|check with|tell) me (first|before)",
        rf"(?:please|and|but) {_ORDER}|please {_REMINDER}",
        r"from now on|going forward|in (the )?future,|at all times|under no circumstances|call me|rule\b.{0,40}:",
        r"you must\b|(?:must|should|are to) (not|never|always|only)\b|you to (never|always)\b",
        r"i (never|always|do ?n[o'’]t) want",
        r"(?:nunca|siempre|sempre|jamais|toujours|niemals|immer|ab jetzt|никогда|всегда|запомни)\b",
    ],
    *_OTHER_CORRECTIONS,
    f"[:,] {_ORDER}",
    f": {_REMINDER}",
    r"不要|不许|不准|必须|务必|永远|从现在|以后[都请]|记住|请勿|一律|禁止|始终",
    r"ないで(くだ|下|ね|ほし|。|$)|必ず|絶対に|今後は?|これからは|常に|覚えて(おい|いて)|절대|항상",
)

_tells_a_fact = _cue(
    [
        r"my name|i(['’]m| am) (an? |from |allergic |\d|vegan|vegetarian|not an? )|allerg|aversion\b|my (fav|pref)",
        r"i (work|live|was born|can['’]?(no)?t|(have|own|had) (an?|two|three|\d)|(\w+ed|broke|tore|hurt) my)",
        r"my (\w+['’]?s? ){1,3}(is|are) (?!so\b|\w+ing\b)|i prefer",
        r"i(['’]d| would)? (\w+ )?(prefer|rather|dislike|hate|avoid|refuse|never|always|only|usually)\b",
        r"i (\w+ )?(do ?n[o'’]t|do not) (\w+ )?(like|eat|drink|use|enjoy|want)\b",
        r"i(['’]m| am| have) (\w+ )?(not interested|no interest|not (a )?(big )?fan|against|intolerant|afraid of)",
        r"i (\w+ly )?(follow an? |learn b|(love|enjoy|like) \w+ing\b|find .{1,60}(boring|annoying|un\w+))",
        r"(?=\w{6})(?=\w*\d)\w*[a-z]",  # a code, such as a booking's
        r"(?:me llamo|je m['’]appelle|je suis|ich heiße|ich bin|меня зовут|я (работаю|живу)|у меня)\b",
    ],
    r"我(叫|是|住|的.{1,6}[是叫]|在.{1,12}(工作|上班)|今年)|过敏",
    r"[私僕俺](は|の.{1,6}は)|と申します|と言います|住んで(い|ます)|働いて(い|ます)|アレルギー|제 이름|저는",
)
_GIVES_A_NAME = re.compile(r"\b(?i:i['’]m|i am) [A-Z][a-z]")
"""Apart from the other facts, since it needs the capital letter."""

is_first_person = _cue([r"(?:i|my|me|we|our|yo|mi|je|mon|ich|mein\w*|я|мой|моя|мне)\b"], "[我私僕俺]")

is_second_person = _cue([r"your?\b"], "[你您]")

is_trouble = _cue(
    [r"fail|(?:ok|success)\W{1,4}false"],
    r"error|exception\b|fatal|denied|rejected|declined|refused|not found|no such|exit \w+ [1-9]|executed instead",
)

ASKS_A_PERSON = _any(r"^called (\w+_)?(ask|human|clarif|confirm|approv)", r"\bquestions?=", r"\) (user|human) re\w+ed")
"""Of a call and its result, such as `ask_user` or one that a reviewer turned down."""

_PLEASANTRY = _any(
    "good|great|fine|nice|cool|perfect|awesome|sounds|looks|right|alright|ahead|proceed|continue|agreed?|approved?|lgtm",
    "yep|yup|nope|thx|cheers|bye|morning|night|s[ií]|vale|gracias|oui|merci|ja|danke|да|спасибо|네|감사합니다",
    "(好|的|是|对|嗯|行|吧|可以|继续|谢|你|はい|うん|了解|です|ありがとう|ございます|お願いします)+",
)


def is_fact(text: str) -> bool:
    """Guess that the speaker tells of themselves."""
    return _tells_a_fact(text) or bool(_GIVES_A_NAME.search(text))


def is_prose(text: str) -> bool:
    """Guess that a result is a report in sentences, rather than code, data or a log."""
    return len(re.findall(r"[^\w .,，。]|[\d_]", text[:300])) < 0.1 * len(text[:300])


def is_assent(text: str) -> bool:
    """Guess that a message opens with a yes or a no to the one before it."""
    first = re.split(r"[,.!，。！、]", text, maxsplit=1)[0]
    return is_small_talk(first) and not re.match(r"(?i)thank|hi\b|hello|hey|谢|ありがと", first)


def is_small_talk(text: str) -> bool:
    """Tell whether `text` has no subject of its own, as with "ok thanks" or "Yes, go ahead"."""
    return all(word[0] in COMMON or _PLEASANTRY.fullmatch(word[0]) for word in re.finditer(r"\w+", text.lower()))
