import asyncio
import time
from unittest import mock

import pytest

from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.server.streaming import EventStream


def test_a_failure_as_the_first_keep_alive_falls_due_leaves_the_headers_to_the_caller():
    async def prepare():
        time.sleep(0.3)  # This blocks the loop, so the keep-alive is due as soon as the error is raised.
        raise RequestError("No.")

    send = mock.AsyncMock()
    stream = EventStream(mock.Mock(prepare=prepare), mock.MagicMock, mock.AsyncMock(), 0.5, {})
    with pytest.raises(RequestError):
        asyncio.run(stream({"type": "http", "method": "POST"}, asyncio.Event().wait, send))
    send.assert_not_called()
