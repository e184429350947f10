"""Our worker in each comparison. It runs first, and saves its weights and data for the peer."""
