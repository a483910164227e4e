"""`toolcall-proxy render`"""

import asyncio
import sys
from argparse import Namespace
from pathlib import Path

from proxy.cli import config
from proxy.cli.terminal import print_json
from proxy.core.chat import Chat
from proxy.core.errors import SetupError
from proxy.core.files import read_text
from proxy.core.plan import Plan
from proxy.core.wire import read_body
from proxy.dialects.chat.reader import CHAT
from proxy.dialects.messages.reader import MESSAGES
from proxy.dialects.responses.reader import RESPONSES
from proxy.models.ready import fix_thinking
from proxy.models.served import ServedModel, ServedModels
from proxy.prompting.planning import make_plan


def run(flags: Namespace) -> int:
    models = ServedModels(config.load(vars(flags), needs_backend=False))
    dialect = next(one for one in (CHAT, RESPONSES, MESSAGES) if one.name == flags.api)
    chat, _ = dialect.read(read_body(read_text(Path(flags.file)).encode()))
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


async def _plan(model: ServedModel, chat: Chat) -> tuple[Plan, str]:
    if not model.settings.backend_url:
        if not (profile := model.loader.own_profile):
            raise SetupError("there is no template to render; give --chat-template or --backend-url")
        fix_thinking(chat, profile, model.settings.thinking)
        return make_plan(chat, profile, "grammar", model.loader.own_sight), profile.format.name
    try:
        backend = await model.loader.wake(model.http)
        loaded = await model.loader.load(backend, await model.loader.template(backend))
        loaded.adapt(chat)
        return (await asyncio.to_thread(loaded.render, chat)).plan, loaded.profile.format.name
    finally:
        await model.http.close()
