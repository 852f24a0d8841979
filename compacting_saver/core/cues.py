"""How people mark a standing rule, a fact about themselves, or a correction.

These are grammar, not topics. A sentence in a language that is missing here is still ranked by its words.
"""

import re
from typing import TypeAlias

Cue: TypeAlias = re.Pattern[str]


def _any(*patterns: str) -> Cue:
    return re.compile("|".join(patterns), re.IGNORECASE)


RULE = _any(
    r"(^|[:,] |\b(please|and|but) )(never|always|avoid|only (ever|use))\b",
    r"(^|[:,] |\b(please|and|but) )do ?n[o'’]t\b(?! (worry|know|think|hesitate))",
    r"\b(from now on|going forward|in (the )?future,|at all times|under no circumstances|call me|rule\b.*:)",
    r"\b(you must|(must|should|are to) (not|never|always|only)|you to (never|always))\b",
    r"\bI (never|always|do ?n[o'’]t) want",
    r"(^|please )(remember( that|:| to)|keep in mind|make sure|whenever |every time )",
    r"(^|please )(reply|answer|respond) (only )?in ",
    r"\b(nunca|siempre|sempre|jamais|toujours|niemals|immer|ab jetzt|никогда|всегда|запомни)\b",
    r"不要|不许|不准|必须|务必|永远|从现在|以后[都请]|记住|请勿|一律|禁止|始终",
    r"ないで(くだ|下|ね|ほし|。|$)|必ず|絶対に|今後は?|これからは|常に|覚えて(おい|いて)|절대|항상",
)

SELF = _any(
    r"\b(my name|I(['’]m| am) (an? |from |allergic |\d|(?-i:[A-Z][a-z]))|I (work|live|was born|prefer|can['’]?(no)?t))",
    r"\b(I (have|own|had) (an?|two|three|\d)|my (\w+['’]?s? ){1,3}(is|are) (?!so\b|\w+ing\b))",
    r"\bI (\w+ed|broke|tore|hurt) my",
    r"\b(me llamo|je m['’]appelle|je suis|ich heiße|ich bin|меня зовут|я (работаю|живу)|у меня)\b",
    r"我叫|我是|我住|我的.{1,6}[是叫]|我在.{1,12}(工作|上班)|我今年|过敏",
    r"[私僕俺](は|の.{1,6}は)|と申します|と言います|住んで(い|ます)|働いて(い|ます)|アレルギー|제 이름|저는",
)

FIRST_PERSON = _any(r"\b(I|my|me|we|our|yo|mi|je|mon|ich|mein\w*|я|мой|моя|мне)\b|[我私僕俺]")

SECOND_PERSON = _any(r"\byour?\b|[你您]")

CORRECTION = _any(
    r"\b(actually|correction|I meant|scratch that|no longer|any ?more|instead|my mistake|was wrong)\b",
    r"\bchanged? (it |that )?to\b",
    r"\b(sorry,|, not |from now on|moved to|is now|en realidad|en fait|eigentlich|на самом деле)",
    r"其实|更正|改成|改为|说错|不再|不是.{1,12}而?是|搬到",
    r"訂正|実は|ではなく|じゃなく|間違え|変更|引っ越し",
)

ADDITION = _any(r"\b(also|too|as well|another)\b|也|还|も")

WHEN = _any(r"\b(yesterday|tomorrow|last|next|ago|recently|just)\b|昨|明[天日年]|去年|最近|[上下先来][周週]")
