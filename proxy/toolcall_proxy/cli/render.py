"""`toolcall-proxy render`"""

import asyncio
import sys
from argparse import Namespace
from pathlib import Path

from toolcall_proxy.agents.interruptions import read_request
from toolcall_proxy.apis.chat.reader import CHAT
from toolcall_proxy.apis.messages.reader import MESSAGES
from toolcall_proxy.apis.responses.reader import RESPONSES
from toolcall_proxy.cli import config
from toolcall_proxy.cli.terminal import print_json
from toolcall_proxy.core.chat import Chat
from toolcall_proxy.core.client_json import read_body
from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.core.files import read_text
from toolcall_proxy.library.prompt import Prompt
from toolcall_proxy.models.served import ServedModel, ServedModels


def run(flags: Namespace) -> int:
    models = ServedModels(config.load(vars(flags), needs_backend=False))
    api = next(one for one in (CHAT, RESPONSES, MESSAGES) if one.name == flags.api)
    chat, _ = read_request(api, read_body(read_text(Path(flags.file)).encode()))
    model = models.find(chat.model)
    prompt = asyncio.run(_render(model, model.with_defaults(chat)))
    if flags.json:
        print_json(
            {
                "prompt": prompt.text,
                "format": prompt.capabilities.format.name,
                "start": prompt.completion.start,
                "stop": prompt.stop,
                "grammar": prompt.grammar,
            }
        )
    else:
        sys.stdout.buffer.write(prompt.text.encode())
    return 0


async def _render(model: ServedModel, chat: Chat) -> Prompt:
    if not model.settings.backend_url:
        if not model.loader.own_model:
            raise SetupError("there is no template to render; give --chat-template or --backend-url")
        return model.loader.own_model.render_chat(chat, "grammar")
    try:
        backend = await model.loader.wake(model.http)
        ready = await model.loader.load(backend, await model.loader.template(backend))
        return await asyncio.to_thread(ready.render, ready.adapt(chat))
    finally:
        await model.http.close()
