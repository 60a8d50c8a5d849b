"""Programs that are sent to a worker's host as text. They import nothing from this package."""
