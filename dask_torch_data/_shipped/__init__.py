"""The code that is sent to the scheduler and the workers. It imports no torch."""
