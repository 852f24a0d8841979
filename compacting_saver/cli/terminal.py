"""Text for a terminal. What comes from a store is never markup or a control code, and a password is never shown."""

import json
import re
from collections.abc import Iterable
from urllib.parse import unquote

_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_PASSWORD = re.compile(r"://[^:/]*:(.*)@|password\s*=\s*('[^']*'|[^&\s]*)", re.IGNORECASE | re.DOTALL)


class UserError(Exception):
    """Ends the command with one line."""


def one_line(text: str) -> str:
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def indented(text: str) -> str:
    return "\n".join(f"    {one_line(line)}".rstrip() for line in text.replace("\r\n", "\n").split("\n"))


def json_line(value: object) -> str:
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False, default=str))


def print_json_list(values: Iterable[object]) -> None:
    """Print each value as it comes, on a line of its own."""
    print("[", end="")
    for i, value in enumerate(values):
        print("," if i else "", json_line(value), sep="\n", end="")
    print("\n]")


def row(*cells: object) -> str:
    """Numbers in columns, then one text. The text comes last so that rows can be printed as they are found."""
    *columns, text = cells
    aligned = "".join(f"{cell:>16,}" if isinstance(cell, int) else f"{cell!s:>16}" for cell in columns)
    return f"{aligned}  {one_line(str(text))}"


def without_passwords(text: str, arguments: Iterable[str]) -> str:
    """A driver that cannot parse a URL quotes it, or takes pieces of its password for the host and the port."""
    passwords = [found[1] or found[2] or "" for argument in arguments for found in _PASSWORD.finditer(argument)]
    whole = {form for password in passwords for form in (password, unquote(password), repr(password)[1:-1])}
    pieces = {piece for password in whole for piece in re.split(r"[@/:?#&=\s',]", password)}
    for secret in sorted(filter(None, whole | pieces), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "***", text)
    return text
