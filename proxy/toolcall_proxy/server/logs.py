"""Log lines, as text or as JSON. They never hold a key, a prompt or a model's output."""

import json
import logging
import re
import time
from collections.abc import Mapping

log = logging.getLogger(__name__)

_BARE_VALUE = re.compile(r"[A-Za-z0-9_.,:/@+-]+")


def log_request(fields: Mapping[str, object]) -> None:
    """Log a request's one line. Fields that are None are left out."""
    log.info("request", extra={"fields": {key: value for key, value in fields.items() if value is not None}})


def configure(format: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if format == "json" else _TextFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("toolcall_proxy").setLevel(level.upper())


class _TextFormatter(logging.Formatter):
    """Quotes and escapes text from clients and backends, so that such text cannot forge a field or a line."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {key}={_quoted(str(value))}" for key, value in getattr(record, "fields", {}).items())
        return _escaped(f"{_timestamp(record)} {record.levelname} {record.message}{fields}")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": _timestamp(record), "level": record.levelname, "message": record.getMessage()}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}))


def _quoted(value: str) -> str:
    return value if _BARE_VALUE.fullmatch(value) else json.dumps(value, ensure_ascii=False)


def _escaped(line: str) -> str:
    if line.isprintable():
        return line
    return "".join(character if character.isprintable() else json.dumps(character)[1:-1] for character in line)


def _timestamp(record: logging.LogRecord) -> str:
    return time.strftime(f"%Y-%m-%dT%H:%M:%S.{int(record.msecs):03}Z", time.gmtime(record.created))
