"""The way from planned batches to tensors: views, read-ahead, transforms and collation."""
