"""What the proxy tells the model in its own words, where the template does not."""

from proxy.core.schemas import Schema
from proxy.core.wire import Json
from proxy.formats.schema import Format
from proxy.formats.writing import write_calls, write_json
from proxy.templates.profile import Profile


def tool_instructions(profile: Profile, tools: list[Json]) -> list[str]:
    """What the proxy must tell the model about these tools, because the template does not."""
    if tools and profile.describes_tools:
        listing = "\n".join(write_json(tool["function"]) for tool in tools)
        return [f"You can call these tools:\n{listing}\n\n{describe_calls(profile.format)}"]
    return [describe_calls(profile.format)] if tools and not profile.choice.explained else []


def describe_calls(format: Format) -> str:
    example = write_calls(format, [("tool_name", {"parameter_name": "value"})]).strip()
    return (
        f"To call a tool, write exactly this, with the tool's name and parameters:\n{example}\n\n"
        "Call a tool when the request needs one. Once you have its result, answer the user in plain words."
    )


def describe_answer(schema: Schema) -> str:
    if schema == {"type": "object"}:
        return "Give your answer as one JSON object, and nothing else."
    return f"Give your answer as JSON that follows this schema, and nothing else:\n{write_json(schema)}"
