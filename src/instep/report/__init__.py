"""Events on their way from the workers to the terminal, to files and to TensorBoard."""
