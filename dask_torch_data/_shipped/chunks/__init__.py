"""Code that runs on both sides: what a chunk holds, taking rows from it, and sending them."""
