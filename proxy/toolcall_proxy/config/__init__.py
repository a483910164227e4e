"""Reads and checks the settings, for the command and for the ASGI application."""

from toolcall_proxy.config.loading import MODEL_OPTIONS, OPTIONS, PREFIX, add_flags, load, load_for_host, load_to_serve

__all__ = ["MODEL_OPTIONS", "OPTIONS", "PREFIX", "add_flags", "load", "load_for_host", "load_to_serve"]
