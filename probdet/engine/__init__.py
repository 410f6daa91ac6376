"""Training: datasets, the trainer, and runs that end calibrated and evaluated."""
