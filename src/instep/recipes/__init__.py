"""Ready-made jobs, built on the public API alone. Each module has a function `job`."""
