"""The samplers: they walk an order, tell the read-ahead what is coming, and save their place."""
