"""The built-in race on MNIST, and pictures of optimizers and schedules."""
