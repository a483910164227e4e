"""`toolcall-proxy render`"""

import asyncio
import sys
from argparse import Namespace
from pathlib import Path

from proxy.agents.requests import read_request
from proxy.cli import config
from proxy.cli.terminal import print_json
from proxy.core.chat import Chat
from proxy.core.errors import SetupError
from proxy.core.files import read_text
from proxy.core.wire import read_body
from proxy.dialects.chat.reader import CHAT
from proxy.dialects.messages.reader import MESSAGES
from proxy.dialects.responses.reader import RESPONSES
from proxy.library.prompt import Prompt
from proxy.models.served import ServedModel, ServedModels


def run(flags: Namespace) -> int:
    models = ServedModels(config.load(vars(flags), needs_backend=False))
    dialect = next(one for one in (CHAT, RESPONSES, MESSAGES) if one.name == flags.api)
    chat, _ = read_request(dialect, read_body(read_text(Path(flags.file)).encode()))
    model = models.find(chat.model)
    prompt = asyncio.run(_render(model, model.with_defaults(chat)))
    if flags.json:
        print_json(
            {
                "prompt": prompt.text,
                "format": prompt.profile.format.name,
                "start": prompt.plan.start,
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
        ready.adapt(chat)
        return await asyncio.to_thread(ready.render, chat)
    finally:
        await model.http.close()
