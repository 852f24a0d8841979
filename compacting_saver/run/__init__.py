"""When a list is compacted: at the steps of a run, at its end, and on request."""
