# MODEL=Qwen/Qwen3-0.6B docker compose -f deploy/compose/tgi.yaml up --build
# TGI offers no chat template, so the proxy fetches it from Hugging Face by the same id.
services:
  proxy:
    extends: {file: proxy.yaml, service: proxy}
    environment:
      TOOLCALL_PROXY_BACKEND_URL: http://engine:8080
    depends_on: [engine] # so the engine stops only after the proxy has drained

  engine:
    image: ${ENGINE_IMAGE:-ghcr.io/huggingface/text-generation-inference:3.3.7}
    command:
      - --model-id
      - ${MODEL:?name a Hugging Face model}
      - --hostname
      - 0.0.0.0
      - --port
      - "8080"
      - --payload-limit # its own is 2 MB, less than a long history or a screenshot
      - "50000000"
    environment:
      HF_TOKEN:
    volumes: ["models:/data"]
    shm_size: 2g
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
    restart: unless-stopped

volumes:
  models:
