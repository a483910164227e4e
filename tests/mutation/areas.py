"""The code that is mutated."""

_REQUEST_PATH = "access", "app", "connection", "conversation", "http_io", "middleware"
# The files of each area, and its share of the sample.
AREAS = {
    "parsing": (["proxy/toolcall_proxy/parsing/**/*.py"], 0.35),
    "generation": (["proxy/toolcall_proxy/generation/**/*.py"], 0.35),
    "memory": (["proxy/toolcall_proxy/memory/*.py"], 0.15),
    "server": ([f"proxy/toolcall_proxy/server/{name}.py" for name in _REQUEST_PATH], 0.15),
}
