"""What the backend writes for a request. The prompt names the script and the mark, so no state is shared."""

import json

# Of every 1,000 requests, how many get each fault. The others get "answer".
BACKEND_FAULTS = {"silence": 2, "stall": 2, "bad_event": 4, "bad_http": 4, "cut": 4, "error_event": 4, "status_500": 4}
CLIENT_FAULTS = {"leave_early": 5, "leave": 15, "deaf": 1}
FAULTS = BACKEND_FAULTS | CLIENT_FAULTS


def text(mark: str) -> str:
    return f"Looking up {mark}."


def arguments(mark: str) -> str:
    return json.dumps({"city": f"{mark} é {mark} 雪 {mark}"}, ensure_ascii=False)


def pieces(mark: str) -> list[str]:
    """Shorter than two marks each, so that a piece in the wrong stream would show."""
    whole = f'{text(mark)}<tool_call>\n{{"name": "weather", "arguments": {arguments(mark)}}}\n</tool_call>'
    return [whole[start : start + 16] for start in range(0, len(whole), 16)]


MIDDLE = 6  # this many pieces end inside the arguments, where a fault hurts most
