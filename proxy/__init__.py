"""An OpenAI-compatible proxy for raw-text completion backends. The modules are internal; see docs/architecture.md."""
