"""What a provider with a prefix cache would bill, in units of one uncached input token."""

from compacting_saver.plan.tokens import TokenCounter

READ, WRITE, OUTPUT = 0.1, 1.25, 5
_size = TokenCounter().message


class Bill:
    """The cache holds every prefix of whole messages that was ever sent, and nothing expires."""

    def __init__(self):
        self.total, self._cache = 0.0, {}

    def add(self, prompt, reply):
        """Returns the prompt's tokens."""
        cache, tokens = self._cache, 0
        for message in prompt:
            sent = (message.type, str(message.content), str(getattr(message, "tool_calls", "")))
            price = READ if sent in cache else WRITE
            size, cache = cache[sent] if sent in cache else cache.setdefault(sent, (_size(message), {}))
            self.total, tokens = self.total + price * size, tokens + size
        self.total += OUTPUT * _size(reply)
        return tokens
