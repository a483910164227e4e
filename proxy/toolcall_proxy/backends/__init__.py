"""One small adapter for each engine, over one HTTP client and one stream reader."""
