"""The request field `interventions`, and the receipts in an answer."""

import pytest

from proxy.core.errors import RequestError
from tests.dialects.planned import DIALECTS, read
from tests.support.proxy import HELLO

BUDGETS = {
    "chat": {"reasoning": {"max_tokens": 50}},
    "responses": {"thinking_token_budget": 50},
    "messages": {"thinking": {"type": "enabled", "budget_tokens": 50}},
}


@pytest.mark.parametrize("api", DIALECTS)
def test_a_request_chooses_its_interventions(api):
    assert read(api, HELLO).interventions is None
    assert read(api, HELLO, interventions=[]).interventions == frozenset()
    assert read(api, HELLO, interventions=["mend", "budget"], **BUDGETS[api]).interventions == {"mend", "budget"}


@pytest.mark.parametrize("api", DIALECTS)
def test_an_unknown_name_or_a_budget_that_is_turned_off_is_refused(api):
    for body, word in (({"interventions": ["mnd"]}, "mnd"), ({"interventions": ["mend"], **BUDGETS[api]}, "budget")):
        with pytest.raises(RequestError, match=f"interventions.*{word}") as raised:
            read(api, HELLO, **body)
        assert raised.value.status == 400


def test_an_unlimited_budget_needs_no_intervention():
    assert read("chat", HELLO, interventions=[], thinking_token_budget=-1).interventions == frozenset()
