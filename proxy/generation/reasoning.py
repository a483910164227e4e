"""The text that ends open reasoning."""

from proxy.formats.schema import Format, fill
from proxy.formats.writing import after_reasoning
from proxy.generation.state import TurnState


def reasoning_closer(format: Format, text: str) -> str:
    """What ends the reasoning that `text` leaves open, spaced as its opener was."""
    opened = {text.rfind(fill(marker).strip()): (pair, marker) for pair in format.reasoning for marker in pair.open}
    pair, opener = opened[at := max(opened)]
    closer = fill(pair.close[0])
    if text.startswith("\n", at + len(fill(opener).strip())) and closer == closer.strip() and not format.channels:
        closer = ("" if text.endswith("\n") else "\n") + closer + "\n\n"
    return closer + after_reasoning(format)


def closer_after(state: TurnState, text: str) -> str:
    """The closer for this beginning of the turn, whose reasoning the prompt may have opened."""
    plan = state.prompt.plan
    return reasoning_closer(state.format, plan.prompt.removesuffix(plan.constraint.prefill) + text)


def open_reasoning_closer(state: TurnState, keep: int) -> str:
    """Empty if the text is not within reasoning at that place."""
    kept = state.text.raw[:keep]
    return closer_after(state, kept) if state.text.version(kept).parser.reasoning else ""
