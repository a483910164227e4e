# Any image with Python 3.11 or later and its venv module will do.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
# EXTRAS=otel adds what exporting spans needs.
ARG EXTRAS=
WORKDIR /src
RUN python3 -m venv /opt/venv
COPY pyproject.toml requirements.lock README.md LICENSE ./
COPY proxy proxy
RUN /opt/venv/bin/pip install --no-cache-dir --constraint requirements.lock ".${EXTRAS:+[$EXTRAS]}" \
    && /opt/venv/bin/pip uninstall --yes pip setuptools

FROM ${BASE}
LABEL org.opencontainers.image.title="toolcall-proxy" \
      org.opencontainers.image.version="0.2.0" \
      org.opencontainers.image.licenses="Apache-2.0"
COPY --from=build /opt/venv /opt/venv
# Only /tmp is written to, so the root file system may be read-only.
# The server listens on every address, so it starts only with a key or --allow-anonymous.
ENV PATH=/opt/venv/bin:$PATH \
    HF_HOME=/tmp/huggingface \
    PYTHONDONTWRITEBYTECODE=1 \
    PYTHONUNBUFFERED=1 \
    TOOLCALL_PROXY_HOST=0.0.0.0
# A number, since Kubernetes cannot tell from a name that a user is not root.
USER 10001:10001
EXPOSE 8090
# /health and not /ready: restarting the proxy does not bring a backend back.
HEALTHCHECK --interval=15s --timeout=5s --start-period=15s CMD ["python3", "-c", \
    "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ.get('TOOLCALL_PROXY_PORT') or 8090)); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
# No shell in between, so SIGTERM reaches the server and open streams drain.
ENTRYPOINT ["toolcall-proxy", "serve"]
