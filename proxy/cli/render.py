"""`toolcall-proxy render`"""

import asyncio
import sys
from argparse import Namespace

from proxy.chat import Chat
from proxy.cli import config
from proxy.cli.terminal import print_json, read_input
from proxy.dialects.chat_request import CHAT
from proxy.dialects.messages_request import MESSAGES
from proxy.dialects.responses_request import RESPONSES
from proxy.errors import SetupError
from proxy.models import Model, Models
from proxy.prompting.plan import Plan, make_plan
from proxy.wire import read_body


def run(flags: Namespace) -> int:
    models = Models(config.load(vars(flags), needs_backend=False))
    dialect = next(one for one in (CHAT, RESPONSES, MESSAGES) if one.name == flags.api)
    chat, _ = dialect.read(read_body(read_input(flags.file).encode()))
    model = models.find(chat.model)
    plan, format = asyncio.run(_plan(model, model.with_defaults(chat)))
    if flags.json:
        print_json(
            {
                "prompt": plan.prompt,
                "format": format,
                "start": plan.start,
                "stop": plan.stops,
                "grammar": plan.constraint.grammar or None,
            }
        )
    else:
        sys.stdout.buffer.write(plan.prompt.encode())
    return 0


async def _plan(model: Model, chat: Chat) -> tuple[Plan, str]:
    if not model.settings.backend_url:
        if not model.own_prompter:
            raise SetupError("there is no template to render; give --chat-template or --backend-url")
        return make_plan(chat, model.own_prompter, "grammar"), model.own_prompter.format.name
    try:
        backend = await model.connect()
        loaded = await model.load(backend, await model.template(backend))
        return await asyncio.to_thread(loaded.plan, chat), loaded.prompter.format.name
    finally:
        await model.http.close()
