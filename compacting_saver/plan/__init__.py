"""Messages, their sizes, where a list can be cut, and what providers accept. Nothing here does any I/O."""
