# CLIENT_KEY=... VLLM_KEY=... toolcall-proxy serve --config config/several-models.yaml
version: 1
host: 0.0.0.0
api_key:
  apps: ${CLIENT_KEY} # "apps" is the label that the log shows for it
log_format: json

# A model setting up here is the default for every entry below.
sampling:
  temperature: 0.7

models:
  - served_model_name: coder
    aliases: [gpt-4.1]
    backend_url: http://vllm:8000
    backend_api_key: ${VLLM_KEY}
    sampling:
      top_k: 20

  - served_model_name: small
    backend_url: http://llamacpp:8080
    tool_call_parser: hermes
    chat_template_kwargs:
      enable_thinking: false
