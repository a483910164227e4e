"""Work that is done once for each model: loading its chat template, and probing what the template can do."""
