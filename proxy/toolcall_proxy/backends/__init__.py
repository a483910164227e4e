"""One adapter for each inference engine, over a shared HTTP client and a shared stream reader."""
