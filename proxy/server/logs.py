"""Log lines, as text or as JSON. They never hold a key, a prompt or a model's output."""

import json
import logging
import time

log = logging.getLogger(__name__)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {key}={value}" for key, value in getattr(record, "fields", {}).items())
        return f"{_timestamp(record)} {record.levelname} {record.message}{fields}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": _timestamp(record), "level": record.levelname, "message": record.getMessage()}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}), ensure_ascii=False)


def _timestamp(record: logging.LogRecord) -> str:
    return time.strftime(f"%Y-%m-%dT%H:%M:%S.{int(record.msecs):03}Z", time.gmtime(record.created))


def log_request(**fields: object) -> None:
    """Log a request's one line. Fields that are None are left out."""
    log.info("request", extra={"fields": {key: value for key, value in fields.items() if value is not None}})


def configure(format: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if format == "json" else _Text())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("proxy").setLevel(level.upper())
