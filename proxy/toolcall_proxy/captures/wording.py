"""The report's words for each cause: what was wrong, and what the proxy does about it."""

from collections.abc import Collection

# Stored captures may hold `repeated_call`, `announced_step` and retries of `unknown_tool`.
INTERVENTIONS = {
    "invalid_arguments": ("An argument breaks the tool's schema", "Retried the arguments"),
    "malformed_call": ("The call cannot be read", "Retried it from the broken argument on"),
    "unknown_tool": ("No such tool was offered", "Retried the name"),
    "doubtful_value": ("A value is ambiguous", "Retried the value"),
    "no_call": ("The call that tool_choice demands is missing", "Retried the answer"),
    "forbidden_call": ("A call began, although tool_choice is none", "Continued from before it, without tools"),
    "invalid_answer": ("The answer breaks response_format", "Retried the answer"),
    "value_loop": ("A value repeats itself endlessly", "Stopped the generation"),
    "content_loop": ("The answer repeats itself endlessly", "Ended the turn"),
    "call_flood": ("One call is repeated many times", "Ended the turn after the first"),
    "repeated_call": ("The same call again, after equal results", "Told the model, and asked again"),
    "thinking_loop": ("The reasoning repeats itself endlessly", "Closed the reasoning"),
    "thinking_budget": ("The reasoning reached its budget", "Closed the reasoning"),
    "unfinished_thought": ("The turn ended inside its reasoning", "Closed it, and let the model answer"),
    "empty_answer": ("The turn has no answer and no call", "Asked the model to continue"),
    "announced_step": ("A step was announced but not taken", "Let the model continue"),
    "resume": ("The backend's stream ended early", "Continued from the text so far"),
}

# The parser reports these faults but cannot repair them. It repairs all other kinds.
UNREPAIRED = {
    "cut_call": "The text ends inside the call",
    "call_remains": "The turn ends in the remains of a call",
    "broken_json": "The JSON inside a tag is broken",
    "unchecked_arguments": "The schema could not be checked",
    "hidden_message": "A message to a built-in tool was dropped",
} | {
    cause: INTERVENTIONS[cause][0]
    for cause in ("invalid_arguments", "unknown_tool", "malformed_call", "doubtful_value", "invalid_answer")
}

_COMMON_REPAIRS = {
    "encoded_arguments": "The arguments are a string, not an object",
    "trailing_comma": "The JSON has a trailing comma",
    "raw_control_character": "A JSON string has an unescaped character",
    "respelled_name": "The tool's name has other case, separators or a prefix",
    "bare_call": "The call lacks its wrapper",
    "fenced_call": "The call stands in a Markdown fence",
    "missing_call_closer": "The call lacks its closer",
    "call_in_reasoning": "The call stands in unclosed reasoning",
}

PREFIX_BREAKS = {
    "tools_changed": "The client changed the tools, or their order",
    "system_changed": "The system message or the date changed",
    "history_edited": "The client edited or dropped an earlier message",
    "options_changed": "An option that the template reads changed",
    "reasoning_dropped": "Earlier reasoning was left out of the prompt",
    "": "No break: the prompt was a conversation's first, or extended the last",
}

OUTCOMES = {
    "helped": "Helped",
    "failed": "Did not help",
    "repaired": "Repaired by the parser",
    "left": "No intervention",
    "unknown": "Outcome not recorded",
}
STATUSES = {"fixed": "Fixed", "unfixed": "Not fixed", "error": "Error", "unknown": "Not recorded"}


def problem(cause: str) -> str:
    if cause in INTERVENTIONS:
        return INTERVENTIONS[cause][0]
    return UNREPAIRED.get(cause) or _COMMON_REPAIRS.get(cause, "The syntax is malformed")


def action(cause: str, outcomes: Collection[str]) -> str:
    if "helped" in outcomes or "failed" in outcomes:
        return INTERVENTIONS[cause][1]
    if "unknown" in outcomes:
        return "Generated again"
    return "Read it as it was meant" if "repaired" in outcomes else "Did not intervene"
