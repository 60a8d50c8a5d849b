"""The two samplers, their options, and the states of earlier releases."""
