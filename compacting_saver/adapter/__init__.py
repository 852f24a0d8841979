"""All that depends on the insides of LangGraph, of its savers or of LangChain."""
