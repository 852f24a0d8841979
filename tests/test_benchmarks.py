"""The benchmarks' own arithmetic, and their reading of recorded threads."""

import pytest
from langchain_core.messages import AIMessage

from benchmarks.billing import Bill
from benchmarks.workloads import BadData, recorded_threads

from .support import tokens, user

GOOD = b'{"messages": [{"role": "user", "content": "Hi"}]}'


def test_a_cached_prefix_is_billed_at_a_tenth_and_nothing_after_a_change_is():
    bill, reply, first, second, other = Bill(), AIMessage("Yes."), [user(0)], [user(1)], [user(2)]
    for prompt in (first, first + second, other + second):
        bill.add(prompt, reply)
    written = tokens(first + second + other + second)
    assert bill.total == pytest.approx(1.25 * written + 0.1 * tokens(first) + 5 * 3 * tokens([reply]))


@pytest.mark.parametrize(
    "line", [b"{", b"[]", b"\xff", b'{"id": 1}', b'{"messages": [3]}', b'{"messages": [{"role": "x", "content": ""}]}']
)
def test_a_bad_line_of_data_is_named(tmp_path, line):
    (tmp_path / "chats.jsonl").write_bytes(b"\xef\xbb\xbf" + GOOD + b"\r\n\r\n" + line)
    with pytest.raises(BadData, match=r"chats\.jsonl, line 3: "):
        list(recorded_threads(tmp_path))
