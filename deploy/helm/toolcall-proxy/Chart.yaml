apiVersion: v2
name: toolcall-proxy
description: An OpenAI-compatible proxy that turns a raw-text backend's output into exact tool calls and reasoning
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0" # for the preStop sleep action
