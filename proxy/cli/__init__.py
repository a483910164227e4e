"""The `toolcall-proxy` command."""
