"""When compaction happens, and on which thread."""
