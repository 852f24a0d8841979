"""The shape of message list that every provider takes, checked without any of the library's own code."""

from langchain_core.messages import convert_to_messages


def problems(messages):
    """What is wrong with a list. Only its last message may hold calls that still wait for their results."""
    body = convert_to_messages(messages)
    while body and body[0].type == "system":
        body = body[1:]
    found = [f"it opens with a {body[0].type} message"] if body and body[0].type != "human" else []
    waiting = []
    for i, message in enumerate(body):
        if message.type == "tool":
            if message.tool_call_id in waiting:
                waiting.remove(message.tool_call_id)
            else:
                found.append(f"message {i} is a result without a call")
            continue
        if waiting:
            found.append(f"a call before message {i} has no result")
        waiting = [
            call["id"] for call in (*getattr(message, "tool_calls", ()), *getattr(message, "invalid_tool_calls", ()))
        ]
    return found


def alternates(messages):
    """What the chat templates of Gemma and Mistral demand: leaving tool use aside, user and assistant take turns."""
    said = [
        m.type
        for m in convert_to_messages(messages)
        if m.type in ("human", "ai") and not getattr(m, "tool_calls", None)
    ]
    return all(kind == ("ai" if i % 2 else "human") for i, kind in enumerate(said))
