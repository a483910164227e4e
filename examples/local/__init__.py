"""A real llama.cpp server and a small model on this computer, for the demo and the live tests."""
