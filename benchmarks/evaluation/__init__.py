"""The three parts of `make eval`: single questions, recorded slips, and tasks of several steps."""
