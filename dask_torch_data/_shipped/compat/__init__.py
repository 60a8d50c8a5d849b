"""Non-public interfaces of the scheduler and the workers."""
