"""The served models: from their settings to a backend and a template that are ready for requests."""
