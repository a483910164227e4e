"""What the backend writes for a request. The prompt names the script and the mark, so no state is shared."""

import json

# Of every 1,000 requests, how many get each fault. The others get "answer".
# These break the first stream alone, so the answer is resumed.
BREAKS = {"bad_event": 10, "bad_http": 10, "cut": 10, "error_event": 10}
# The call is malformed, and a retry fixes it. The second script also breaks the stream of the first retry.
BAD_CALLS = {"abandoned": 10, "abandoned_then_cut": 10}
# The call is never finished: the model stops inside it in every retry, or the engine's limit ends it.
HALF_CALLS = {"abandoned_always": 4, "limit": 4}
# The call breaks its schema, and must go out as it was written.
INVALID_CALLS = {"invalid": 10}
BACKEND_FAULTS = (
    BREAKS | BAD_CALLS | HALF_CALLS | INVALID_CALLS | {"silence": 2, "stall": 2, "cut_always": 4, "status_500": 4}
)
CLIENT_FAULTS = {"leave_early": 5, "leave": 15, "deaf": 1}
FAULTS = BACKEND_FAULTS | CLIENT_FAULTS
# What the backend does with a cache warming request.
WARMING_FAULTS = "none", "status_500", "cut", "stall"


def text(mark: str) -> str:
    return f"Looking up {mark}."


def final_answer(mark: str) -> str:
    """An answer that is long enough to be read ahead, since the template respells the reasoning before it."""
    return " ".join(f"{mark} {number}" for number in range(300))


def arguments(mark: str) -> str:
    return json.dumps({"city": f"{mark} é {mark} 雪 {mark}"}, ensure_ascii=False)


def invalid_arguments(mark: str) -> str:
    return json.dumps({"city": [mark]})


def call(arguments: str) -> str:
    return f'<tool_call>\n{{"name": "weather", "arguments": {arguments}}}\n</tool_call>'


def pieces(script: str, mark: str, begun: str, is_retry: bool) -> list[str]:
    """Return the rest of the answer that the prompt has begun. Raise ValueError if that beginning is wrong.

    A piece is shorter than two marks, so that a piece in the wrong stream would show.
    """
    answer = text(mark) + call(arguments(mark))
    value = answer.index('"city":') + len('"city":')
    if is_retry and (script not in BAD_CALLS | HALF_CALLS or begun.rstrip(' "') != answer[:value]):
        raise ValueError(f"a retry that does not go back to the start of a faulty value: {begun!r}")
    if script in HALF_CALLS or (script.startswith("abandoned") and not is_retry):
        answer = answer[: value + 7]
    elif script == "invalid":
        answer = text(mark) + call(invalid_arguments(mark))
    if not answer.startswith(begun):
        raise ValueError(f"the prompt does not end in this request's own text: {begun!r}")
    return [answer[start : start + 16] for start in range(len(begun), len(answer), 16)]


def is_verified(script: str, number: int) -> bool:
    """Half of the requests go to /agent. Only /v1 sends a part of a call."""
    return number % 2 == 0 and script not in ("held", "leave", "limit")


MIDDLE = 6  # This many pieces end inside the arguments, where a fault hurts most.
