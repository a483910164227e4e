"""The three parts of `make eval`: single questions, recorded malformed calls, and tasks of several steps."""
