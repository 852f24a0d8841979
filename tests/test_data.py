"""What is stored is what was written, and nothing that a graph wrote is deleted or hidden."""

from decimal import Decimal

import pytest
from langgraph.checkpoint.memory import InMemorySaver

from compacting_saver import CompactingSaver

from .support import CONFIG, SMALL, call, chat, loaded, result, talk, transcript


@pytest.mark.parametrize("new", [{"a": Decimal(100), "b": True}, {"b": True, "a": 100.0}, {"a": 100, "b": 1}])
def test_an_edit_that_compares_equal_is_stored(store, new):
    graph = chat(CompactingSaver(store.connect()))
    before = [*transcript(8), call(0, b=1, a=100), result(0)]
    store.call(graph, "update_state", CONFIG, {"messages": before}, as_node="model")
    talk(store, graph, [8])
    store.call(graph, "update_state", CONFIG, {"messages": [call(0, **new)]})
    assert repr(loaded(store, graph)[16].tool_calls[0]["args"]) == repr(new)


@pytest.mark.parametrize("listing_lags", [False, True])
def test_a_head_that_a_lagging_replica_does_not_show_is_no_reason_to_delete(listing_lags):
    class Lagging(InMemorySaver):
        lags = False

        def put_writes(self, config, writes, task_id, task_path=""):
            super().put_writes(config, writes, task_id, task_path)
            self.lags |= writes[0][0].startswith("__compacting")

        def get_tuple(self, config):
            return None if self.lags else super().get_tuple(config)

        def list(self, config, **kwargs):
            return iter(()) if self.lags and listing_lags else super().list(config, **kwargs)

    inner = Lagging()
    saver = CompactingSaver(inner, **SMALL)
    chat(saver).update_state(CONFIG, {"messages": transcript(5)}, as_node="model")
    assert inner.lags
    inner.lags = False
    assert saver.history(CONFIG) == transcript(5)
