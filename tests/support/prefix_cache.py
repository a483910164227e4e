"""An engine's prefix cache over characters, which counts what the engine has to read."""

import os


class PrefixCache:
    """It keeps every text that the engine has read or written, as vLLM does while it has room."""

    def __init__(self):
        self._texts = [""]

    def read(self, prompt, generated=""):
        """Return the number of the prompt's characters that were not cached."""
        cached = max(len(os.path.commonprefix([text, prompt])) for text in self._texts)  # noqa: RUF071
        self._texts = [*(text for text in self._texts if not prompt.startswith(text)), prompt + generated]
        return len(prompt) - cached
