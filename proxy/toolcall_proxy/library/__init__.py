"""Rendering and parsing with no I/O: the public module `toolcall_proxy`, whose first user is the server."""
