"""A tool loop with the model in this process, and no server.

pip install . torch transformers
python examples/library.py [MODEL]
"""

import json
import sys
from collections.abc import Iterator
from threading import Thread

from transformers import AutoModelForCausalLM, AutoTokenizer, TextIteratorStreamer

from toolcall_proxy import Answer, Event, Model, Prompt, Text, fold

NAME = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-4.0-350m"
MAX_TOKENS, MAX_TURNS = 200, 4
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "Get the current weather in a city.",
            "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
        },
    }
]


def get_weather(city: str) -> str:
    return json.dumps({"city": city, "sky": "sunny", "celsius": 21})


class Engine:
    """transformers on a CPU. Any engine that continues raw text will do."""

    def __init__(self, name: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(name)
        self._weights = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        self.was_cut = False

    def stream(self, prompt: Prompt) -> Iterator[str]:
        # The prompt has its BOS already, and the parser needs the special tokens.
        inputs = self._tokenizer(prompt.text, add_special_tokens=False, return_tensors="pt")
        pieces = TextIteratorStreamer(self._tokenizer, skip_prompt=True, skip_special_tokens=False)

        def generate() -> None:
            try:
                ids = self._weights.generate(
                    **inputs,
                    streamer=pieces,
                    max_new_tokens=MAX_TOKENS,
                    do_sample=False,
                    stop_strings=prompt.stop or None,
                    tokenizer=self._tokenizer,
                )
                self.was_cut = ids.shape[1] - inputs.input_ids.shape[1] == MAX_TOKENS
            finally:
                pieces.end()  # also after an error, or the loop below would wait for ever

        thread = Thread(target=generate)
        thread.start()
        yield from pieces
        thread.join()


def answer(engine: Engine, prompt: Prompt) -> Answer:
    """Prints the text as the model writes it."""
    parser, events = prompt.parser(), list[Event]()

    def show(new: list[Event]) -> None:
        events.extend(new)
        print(*(event.text for event in new if isinstance(event, Text)), sep="", end="", flush=True)

    for piece in engine.stream(prompt):
        show(parser.feed(piece))
    show(parser.finish("length" if engine.was_cut else "stop"))
    return fold(events)


def main() -> None:
    model, engine = Model.load(NAME), Engine(NAME)
    print(f"Format: {model.format}")
    messages: list[dict[str, object]] = [{"role": "user", "content": "What is the weather in Paris?"}]
    for _ in range(MAX_TURNS):
        turn = answer(engine, model.render(messages, TOOLS))
        if not turn.calls:
            break
        calls = [{"id": call.id, "function": {"name": call.name, "arguments": call.arguments}} for call in turn.calls]
        messages.append(
            {"role": "assistant", "content": turn.content, "reasoning": turn.reasoning, "tool_calls": calls}
        )
        for call in turn.calls:
            print(f"Call: {call.name} {call.arguments}")
            result = get_weather(**json.loads(call.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    print()


if __name__ == "__main__":
    main()
