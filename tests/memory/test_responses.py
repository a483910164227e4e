"""Stored responses, as the OpenAI SDK uses them."""

import openai
import pytest
from openai.types.responses import ResponseItemList

from tests.support.proxy import WEATHER, call, serving

TOOLS = [{"type": "function", "name": "weather", "parameters": WEATHER, "strict": False}]


def create(proxy, input, **options):
    return proxy.openai.responses.create(model="any", input=input, **options)


def test_a_chain_gives_the_prompt_of_the_whole_history_without_the_old_instructions(proxy, backend):
    backend.say("<think>Hm.</think>" + call(), "Cold.")
    with proxy.openai.responses.stream(model="any", input="Weather?", instructions="Old.", tools=TOOLS) as stream:
        first = stream.get_final_response()
    answer = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "3 °C"}
    second = create(proxy, [answer], previous_response_id=first.id, tools=TOOLS)
    assert (second.previous_response_id, second.store, proxy.openai.responses.retrieve(second.id)) == (
        first.id,
        True,
        second,
    )
    question = {"role": "user", "content": "Weather?"}
    create(proxy, [question, *first.output, answer], tools=TOOLS)
    create(
        proxy,
        [question, {"id": first.output[0].id}, {"type": "item_reference", "id": first.output[1].id}, answer],
        tools=TOOLS,
    )
    assert [request["prompt"] for request in backend.requests[1:]] == [backend.prompt] * 3
    assert "Hm." in backend.prompt
    assert "Old." not in backend.prompt


def test_a_long_chain_is_complete_and_its_input_is_listed_in_pages(proxy, backend):
    client, id = proxy.openai, None
    for number in range(70):
        id = client.responses.create(model="any", input=f"Question {number}.", previous_response_id=id).id
    assert [backend.prompt.count(f"Question {number}.") for number in range(70)] == [1] * 70
    listed = [*client.responses.input_items.list(id, order="asc", limit=50)]
    assert [item.content[0].text for item in listed[::2]] == [f"Question {number}." for number in range(70)]
    page = ResponseItemList.model_validate(proxy.http.get(f"/agent/v1/responses/{id}/input_items").json())
    assert ([item.id for item in page.data], page.has_more) == ([item.id for item in listed[:-21:-1]], True)
    assert proxy.http.get(f"/v1/responses/{id}/input_items?limit=0").json()["error"]["param"] == "limit"


def test_what_was_deleted_or_never_stored_gets_openais_errors(proxy, backend):
    first, unstored = create(proxy, "Hi"), create(proxy, "Hi", store=False)
    second = create(proxy, "More", previous_response_id=first.id)
    proxy.openai.responses.delete(first.id)
    assert unstored.store is False
    for gone in (first, unstored):
        for use in (
            proxy.openai.responses.retrieve,
            proxy.openai.responses.delete,
            proxy.openai.responses.input_items.list,
        ):
            with pytest.raises(openai.NotFoundError, match=gone.id):
                use(gone.id)
        with pytest.raises(openai.NotFoundError, match="Item with id"):
            create(proxy, [{"type": "item_reference", "id": gone.output[0].id}])
    for previous in (first, unstored, second):  # A chain with a missing ancestor counts as not found.
        with pytest.raises(openai.BadRequestError) as refusal:
            create(proxy, "Hi", previous_response_id=previous.id)
        assert (refusal.value.code, refusal.value.param) == ("previous_response_not_found", "previous_response_id")


def test_one_key_never_reaches_anothers(backend):
    with serving(backend, api_key=["one", "two"]) as proxy:
        one, two = (proxy.openai.with_options(api_key=key).responses for key in ("one", "two"))
        stored = one.create(model="any", input="Hi")
        for use in (two.retrieve, two.delete, lambda id: two.create(model="any", input="Hi", previous_response_id=id)):
            with pytest.raises(openai.APIStatusError, match="not found"):
                use(stored.id)
        assert one.retrieve(stored.id) == stored
        assert proxy.http.get(f"/v1/responses/{stored.id}").status_code == 401


def test_with_the_store_off_a_response_says_so(backend):
    with serving(backend, store="off") as proxy:
        first = create(proxy, "Hi")
        assert first.store is False
        with pytest.raises(openai.BadRequestError, match="--store is off"):
            create(proxy, "Hi", previous_response_id=first.id)


def test_a_chain_larger_than_a_body_may_be_is_an_overflow(backend):
    with serving(backend, max_body_bytes=3000) as proxy:
        first = create(proxy, "a" * 2000)
        second = create(proxy, "b" * 2000, previous_response_id=first.id)
        with pytest.raises(openai.BadRequestError) as refusal:
            create(proxy, "More", previous_response_id=second.id)
    assert refusal.value.code == "context_length_exceeded"
