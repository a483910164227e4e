"""Rendering and parsing with no network I/O. The package `toolcall_proxy` exports these classes to users."""
