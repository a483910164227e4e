"""From a Chat to a Plan."""

from proxy.constraints.constraint import constrain
from proxy.core.chat import Chat
from proxy.core.errors import RequestError
from proxy.core.plan import Plan, Support
from proxy.prompting.attachments import place_attachments
from proxy.prompting.deferred_tools import place_tools
from proxy.prompting.images import ImageSlots
from proxy.prompting.prompt import render
from proxy.templates.profile import Profile
from proxy.templates.vision import VisionSupport


def make_plan(chat: Chat, profile: Profile, support: Support, vision: VisionSupport | None = None) -> Plan:
    if chat.agent_mode and chat.hosted_tools and not chat.tools:
        # An agent sends such a request to run a web search, and would take the model's prose for search results.
        names = ", ".join(dict.fromkeys(chat.hosted_tools))[:500]
        message = f"tools: the proxy runs no tools of its own, and so cannot serve {names}"
        raise RequestError(message, code="unsupported_parameter", param="tools")
    slots = ImageSlots(vision) if vision and any(message.attachments for message in chat.messages) else None
    placed = place_tools(place_attachments(chat, slots), in_system_messages=profile.traits.tools_in_system)
    prompt = render(profile, placed)
    text, images = slots.fill(prompt.text, profile.guard) if slots else (prompt.text, ())
    constraint = constrain(chat, profile.format, prompt.start, profile.thinks, support)
    return Plan(
        prompt=text + constraint.prefill,
        images=images,
        start=prompt.start,
        guarded=prompt.guarded,
        constraint=constraint,
        preserved=profile.preserved,
        stops=profile.stops,
        sampling=chat.sampling,
        top_logprobs=chat.top_logprobs,
    )
