"""Tool choice, strict tools and structured output: enforced where the backend can, and always checked."""
