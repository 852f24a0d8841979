"""Guesses at what a sentence is: a rule, a correction, a fact of the speaker's own, or news of trouble.

A guess only decides what is kept when room is short. It never changes what a quotation says.
"""

import re

from ..plan.words import COMMON


def _any(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


def _phrases(*patterns: str) -> re.Pattern[str]:
    """As `_any`, for patterns that never begin inside a word. Not to try them there halves the time of a search."""
    return _any(f"(?<![a-z](?=[a-z ]))(?:{'|'.join(patterns)})")


CORRECTION = _any(
    r"(^|: )(actually|correction|sorry,|no,|wait\b|stop\b|forget|ignore|cancel)|\b(instead|no longer|any ?more)\b",
    r"\b(I meant|(scratch|make) that|after all|never mind|second thought|changed?( of| my)? (plan|mind)|I was wrong)",
    r"\byou (can|may) (now|\w+ .{0,40}(now|again))\b|其实|更正|说错|改成|不用|訂正|やっぱり",
)

RULE = _phrases(
    CORRECTION.pattern,
    r"\b(before|after) (each|every|any|you)\b|\b(ask|check with|tell) me (first|before)",
    r"(^|[:,] |\b(please|and|but) )(never|always|avoid|only (ever|use))\b",
    r"(^|[:,] |\b(please|and|but) )do ?n[o'’]t\b(?! (worry|know|think|hesitate))",
    r"\b(from now on|going forward|in (the )?future,|at all times|under no circumstances|call me|rule\b.{0,40}:)",
    r"\b(you must|(must|should|are to) (not|never|always|only)|you to (never|always))\b",
    r"\bI (never|always|do ?n[o'’]t) want",
    r"(^|: |please )(remember( that|:| to)|keep in mind|make sure|whenever |every time )",
    r"(^|: |please )(reply|answer|respond) (only )?in ",
    r"\b(nunca|siempre|sempre|jamais|toujours|niemals|immer|ab jetzt|никогда|всегда|запомни)\b",
    r"不要|不许|不准|必须|务必|永远|从现在|以后[都请]|记住|请勿|一律|禁止|始终",
    r"ないで(くだ|下|ね|ほし|。|$)|必ず|絶対に|今後は?|これからは|常に|覚えて(おい|いて)|절대|항상",
)

STATED = _phrases(
    r"\b(my name|I(['’]m| am) (an? |from |allergic |\d|(?-i:[A-Z][a-z]))|I (work|live|was born|prefer|can['’]?(no)?t))",
    r"\b(I (have|own|had) (an?|two|three|\d)|my (\w+['’]?s? ){1,3}(is|are) (?!so\b|\w+ing\b))",
    r"\bI (\w+ed|broke|tore|hurt) my|\ballerg|\bI(['’]m| am) (vegan|vegetarian|not an? )",
    r"\bI(['’]d| would)? (\w+ )?(prefer|rather|dislike|hate|avoid|refuse|never|always|only|usually)\b|\bmy (fav|pref)",
    r"\bI (\w+ )?(do ?n[o'’]t|do not) (\w+ )?(like|eat|drink|use|enjoy|want)\b|\baversion\b",
    r"\bI(['’]m| am| have) (\w+ )?(not interested|no interest|not (a )?(big )?fan|against|intolerant|afraid of)",
    r"\bI (\w+ly )?(follow an? |learn b|(love|enjoy|like) \w+ing\b|find .{1,60}(boring|annoying|un\w+))",
    r"\b(?=\w*\d)(?=\w*[a-z])\w{6,}",  # a code, such as a booking's
    r"\b(me llamo|je m['’]appelle|je suis|ich heiße|ich bin|меня зовут|я (работаю|живу)|у меня)\b",
    r"我叫|我是|我住|我的.{1,6}[是叫]|我在.{1,12}(工作|上班)|我今年|过敏",
    r"[私僕俺](は|の.{1,6}は)|と申します|と言います|住んで(い|ます)|働いて(い|ます)|アレルギー|제 이름|저는",
)

FIRST_PERSON = _any(r"\b(I|my|me|we|our|yo|mi|je|mon|ich|mein\w*|я|мой|моя|мне)\b|[我私僕俺]")

SECOND_PERSON = _any(r"\byour?\b|[你您]")

TROUBLE = _any(
    r"error|exception\b|\bfail|fatal|denied|rejected|declined|refused|not found|no such|exit \w+ [1-9]",
    "Executed instead",
    r"\b(ok|success)\W{1,4}false",
)

ASKS_A_PERSON = _any(r"^called (\w+_)?(ask|human|clarif|confirm|approv)", r"\bquestions?=", r"\) (user|human) re\w+ed")
"""Of a call and its result, such as `ask_user` or one that a reviewer turned down."""

_PLEASANTRY = _any(
    "good|great|fine|nice|cool|perfect|awesome|sounds|looks|right|alright|ahead|proceed|continue|agreed?|approved?|lgtm",
    "yep|yup|nope|thx|cheers|bye|morning|night|s[ií]|vale|gracias|oui|merci|ja|danke|да|спасибо|네|감사합니다",
    "(好|的|是|对|嗯|行|吧|可以|继续|谢|你|はい|うん|了解|です|ありがとう|ございます|お願いします)+",
)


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
