"""Work that is done for each request: turning a Chat into a prompt and a CompletionRequest."""
