"""Produces the answer to one request. An answer is one text, which may take several generations of the backend.

Read the modules in this order:

    request        all the I/O of a request: waiting for the model, opening streams, and running several choices
    loop           one choice's loop: generate, validate, accept or discard, and ask the rules what comes next
    feeding        passes one generation's deltas to the output, and stops the generation early if a rule says so
    output         one version of the text, with the events and calls that the parser reads from it
    actions        what a rule may look at and return (Continue, Retry or Stop), and what each action cost
    rules/         the rules
    continuation   the prompt and the sampling options of each generation
    holdback       which events and logprobs go to the client at once, and which wait for the end of the turn
    validation     schema validation, and the demands of `tool_choice`, `strict` and `response_format`
    recorder       keeps a loop's deltas and events for a capture
    warming        has the engine read the next prompt ahead, after a final answer
    prefix_breaks  explains why a prompt did not extend the previous prompt
"""
