"""How people mark a standing rule, a fact or a preference of their own, or a date.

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
    r"\b(from now on|going forward|in (the )?future,|at all times|under no circumstances|call me|rule\b.{0,40}:)",
    r"\b(you must|(must|should|are to) (not|never|always|only)|you to (never|always))\b",
    r"\bI (never|always|do ?n[o'’]t) want",
    r"(^|please )(remember( that|:| to)|keep in mind|make sure|whenever |every time )",
    r"(^|please )(reply|answer|respond) (only )?in ",
    r"\b(nunca|siempre|sempre|jamais|toujours|niemals|immer|ab jetzt|никогда|всегда|запомни)\b",
    r"不要|不许|不准|必须|务必|永远|从现在|以后[都请]|记住|请勿|一律|禁止|始终",
    r"ないで(くだ|下|ね|ほし|。|$)|必ず|絶対に|今後は?|これからは|常に|覚えて(おい|いて)|절대|항상",
)

STATED = _any(
    r"\b(my name|I(['’]m| am) (an? |from |allergic |\d|(?-i:[A-Z][a-z]))|I (work|live|was born|prefer|can['’]?(no)?t))",
    r"\b(I (have|own|had) (an?|two|three|\d)|my (\w+['’]?s? ){1,3}(is|are) (?!so\b|\w+ing\b))",
    r"\bI (\w+ed|broke|tore|hurt) my|\ballerg|\bI(['’]m| am) (vegan|vegetarian|not an? )",
    r"\bI(['’]d| would)? (\w+ )?(prefer|rather|dislike|hate|avoid|refuse|never|always|only|usually)\b|\bmy (fav|pref)",
    r"\bI (\w+ )?(do ?n[o'’]t|do not) (\w+ )?(like|eat|drink|use|enjoy|want)\b|\baversion\b",
    r"\bI(['’]m| am| have) (\w+ )?(not interested|no interest|not (a )?(big )?fan|against|intolerant|afraid of)",
    r"\bI (\w+ly )?(follow an? |learn b|(love|enjoy|like) \w+ing\b|find .{1,60}(boring|annoying|un\w+))",
    r"^(actually|correction|sorry,|I meant|scratch that)|其实|更正|说错|訂正",
    r"\b(me llamo|je m['’]appelle|je suis|ich heiße|ich bin|меня зовут|я (работаю|живу)|у меня)\b",
    r"我叫|我是|我住|我的.{1,6}[是叫]|我在.{1,12}(工作|上班)|我今年|过敏",
    r"[私僕俺](は|の.{1,6}は)|と申します|と言います|住んで(い|ます)|働いて(い|ます)|アレルギー|제 이름|저는",
)

FIRST_PERSON = _any(r"\b(I|my|me|we|our|yo|mi|je|mon|ich|mein\w*|я|мой|моя|мне)\b|[我私僕俺]")

SECOND_PERSON = _any(r"\byour?\b|[你您]")

RELATIVE_DATE = _any(
    r"\b(yesterday|today|tonight|tomorrow|ago|(last|next|this) (\w+day|week|weekend|month|year|night|summer|winter))\b",
    r"[昨今明前后][天日年]|去年|来年|[上下先来今][周週月]",
)
