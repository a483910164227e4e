"""A Responses request that continues a stored one, and the listing of its input."""

import pytest

from tests.support.proxy import HELLO

PATH = "/v1/responses"


def respond(proxy, input, previous=None):
    return proxy.http.post(PATH, json={"input": input, "previous_response_id": previous}).json()


@pytest.mark.parametrize(
    "bad",
    [{"type": "nonsense"}, {"role": "user", "content": 5}, {"role": "user", "content": [{"type": "input_image"}]}],
)
def test_an_error_names_the_place_in_the_clients_own_input(proxy, backend, bad):
    error = respond(proxy, [*HELLO, bad], respond(proxy, "Hi")["id"])["error"]
    assert error["param"].startswith("input[1]")
    assert "input[1]" in error["message"]


@pytest.mark.parametrize("order", ["asc", "desc"])
def test_the_pages_end_although_an_id_comes_twice(proxy, backend, order):
    id = respond(proxy, [{"role": "user", "content": word, "id": "msg_1"} for word in "abc"])["id"]
    pages = proxy.openai.responses.input_items.list(id, limit=1, order=order)
    words = [item.content[0].text for item, _ in zip(pages, range(9), strict=False)]
    assert words == sorted("abc", reverse=order == "desc")


def test_a_history_past_the_limits_is_an_overflow_and_can_still_be_listed(proxy, backend):
    padded, id = [HELLO[0] | {"note": "," * 600_000}], None
    for _ in range(2):
        id = respond(proxy, padded, id)["id"]
    assert respond(proxy, "More", id)["error"]["code"] == "context_length_exceeded"
    assert len(proxy.http.get(f"{PATH}/{id}/input_items").json()["data"]) == 3
