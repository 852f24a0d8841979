"""What is stored is what was written, and nothing that a graph wrote is deleted or hidden."""

from decimal import Decimal

import pytest

from compacting_saver import CompactingSaver

from .support import CONFIG, call, chat, loaded, result, talk, transcript


@pytest.mark.parametrize("new", [{"a": Decimal(100), "b": True}, {"b": True, "a": 100.0}, {"a": 100, "b": 1}])
def test_an_edit_that_compares_equal_is_stored(store, new):
    graph = chat(CompactingSaver(store.connect()))
    before = [*transcript(8), call(0, b=1, a=100), result(0)]
    store.call(graph, "update_state", CONFIG, {"messages": before}, as_node="model")
    talk(store, graph, [8])
    store.call(graph, "update_state", CONFIG, {"messages": [call(0, **new)]})
    assert repr(loaded(store, graph)[16].tool_calls[0]["args"]) == repr(new)
