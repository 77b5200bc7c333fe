"""Commands that set relay up, check it and show it."""
