"""How each contender is set up. Every function takes a ``Setting`` and returns a ``Feed``."""
