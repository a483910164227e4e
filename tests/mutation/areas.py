"""The code that is mutated."""

_GUARDS = "access", "body", "connection", "conversation", "disconnect", "handler", "reader", "record", "routes"
# The files of each area, and its share of the sample.
AREAS = {
    "parsing": (["proxy/toolcall_proxy/parsing/**/*.py"], 0.35),
    "generation": (["proxy/toolcall_proxy/generation/**/*.py"], 0.35),
    "memory": (["proxy/toolcall_proxy/memory/*.py"], 0.15),
    "server": ([f"proxy/toolcall_proxy/server/{name}.py" for name in _GUARDS], 0.15),
}
