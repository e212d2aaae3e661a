"""What is stored or handed over: weights, snapshots, checkpoints and the run folder."""
