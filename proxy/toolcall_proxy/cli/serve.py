"""`toolcall-proxy serve`"""

import logging
from argparse import Namespace

from toolcall_proxy.cli import config
from toolcall_proxy.server import logs
from toolcall_proxy.server.run import serve

log = logging.getLogger(__name__)


def run(flags: Namespace) -> int:
    settings, unknown_variables = config.load_to_serve(vars(flags))
    logs.configure(settings.log_format, settings.log_level)
    for name in unknown_variables:
        log.warning("the variable %s is not a setting, and is ignored", name)
    serve(settings, reread=lambda: config.load_to_serve(vars(flags))[0])
    return 0
