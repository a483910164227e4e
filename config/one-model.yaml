# toolcall-proxy serve --config config/one-model.yaml
# Every flag is a key here. Flags and TOOLCALL_PROXY_* variables override this file.
version: 1
backend_url: http://127.0.0.1:8000
served_model_name: assistant
tool_call_delivery: atomic # each call is sent whole, in one chunk
sampling:
  temperature: 0.7
  top_p: 0.8
