"""Getting a job into worker processes, and those processes started and ended."""
