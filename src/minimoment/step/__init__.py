"""What the optimizers of both frameworks share. Nothing here imports a framework."""
