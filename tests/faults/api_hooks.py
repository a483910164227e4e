"""Loaded by schemathesis: its one check."""

import schemathesis


@schemathesis.check
def no_status_500(context, response, case):
    """502, 503 and 504 are deliberate answers to faults of the backend or the model."""
    if response.status_code == 500:
        raise AssertionError(f"status 500: {response.text}")
