"""Where a faulty part begins and ends, in cases that the tables of slips do not reach."""

from tests.support.mending import ask, save, written
from tests.support.turns import Meant


def test_a_misspelt_key_inside_a_list_is_respelled_and_its_value_stays():
    right = save(edits=[{"text": "kept", "mode": "add"}])
    meant = written(right, parser="hermes")
    outcome = ask(meant.replace('"text"', '"Text"'), Meant(meant.replace("kept", "lost")), parser="hermes")
    assert (outcome.calls, outcome.receipts) == ([right], [("invalid_arguments", "helped")])


def test_a_closer_inside_a_broken_value_does_not_end_the_call():
    right = save(body='Say "hi" and </tool_call> then stop')
    meant = written(right, parser="hermes")
    outcome = ask(meant.replace('\\"hi\\"', '"hi"') + "\nDone.", "?", parser="hermes")
    assert "then stop" not in outcome.answer.content
    outcome = ask(meant.replace('\\"hi\\"', '"hi"') + "\nDone.", Meant(meant), parser="hermes")
    assert (outcome.calls, outcome.answer.content.strip()) == ([right], "Done.")


def test_a_few_equal_long_calls_are_no_loop():
    long = save(body="".join(f"line {number}\n" for number in range(400)))
    text = written(*[long] * 8)
    outcome = ask([text[at : at + 200] for at in range(0, len(text), 200)], "?")
    assert (outcome.calls, outcome.receipts) == ([long] * 8, [])


def test_a_long_run_of_a_short_text_after_prose_is_no_loop():
    outcome = ask(["The table is: ", *["0, " * 100] * 60], "?")
    assert (outcome.answer.finish.reason, outcome.receipts) == ("stop", [])


def test_a_misspelt_name_is_mended_in_the_header_and_stays_in_an_argument():
    right = save(body="Save it")
    outcome = ask(written(right).replace("=save", "=Save"), Meant(written(right)))
    assert (outcome.calls, outcome.receipts) == ([right], [("unknown_tool", "helped")])


def test_a_value_that_is_written_again_keeps_not_even_its_first_character():
    right = written(save(body="Hello there"), parser="glm47")
    outcome = ask(right.partition("Hello")[0] + "Jel", Meant(right), parser="glm47")
    assert outcome.calls == [save()] and outcome.added(1).endswith("<arg_value>")


def test_the_argument_after_a_broken_string_stays_when_the_schema_lists_no_keys():
    right = ("note", {"text": 'Say "hi" now', "tag": "kept"})
    meant, tools = written(right, parser="hermes"), [{"function": {"name": "note", "parameters": {"type": "object"}}}]
    outcome = ask(meant.replace('\\"', '"'), Meant(meant.replace("kept", "lost")), parser="hermes", tools=tools)
    assert (outcome.calls, outcome.receipts) == ([right], [("malformed_call", "helped")])
