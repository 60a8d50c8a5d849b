"""The samplers: they choose an order for a dataset, split it, and keep a position in it."""
