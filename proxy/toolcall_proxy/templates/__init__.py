"""What is found once for each model: its chat template, and what probes show of it."""
