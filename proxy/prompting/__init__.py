"""A Chat to a Plan: the model's own template, and what must be known of it and done to a history before it renders."""
