"""The benchmarks' reading of recorded threads."""

import pytest

from benchmarks.workloads import BadData, recorded_threads

GOOD = b'{"messages": [{"role": "user", "content": "Hi"}]}'


@pytest.mark.parametrize(
    "line", [b"{", b"[]", b"\xff", b'{"id": 1}', b'{"messages": [3]}', b'{"messages": [{"role": "x", "content": ""}]}']
)
def test_a_bad_line_of_data_is_named(tmp_path, line):
    (tmp_path / "chats.jsonl").write_bytes(b"\xef\xbb\xbf" + GOOD + b"\r\n\r\n" + line)
    with pytest.raises(BadData, match=r"chats\.jsonl, line 3: "):
        list(recorded_threads(tmp_path))
