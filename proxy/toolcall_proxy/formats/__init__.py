"""Describes each model's syntax for reasoning and tool calls as data.

Read `definition` first, beside one of the files in builtin/, such as hermes.toml. Then `catalogue` loads those files,
and `writing` writes calls in a format. The `parsing` package reads them.
"""
