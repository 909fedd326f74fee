"""What the trainers of both tasks build on: their interface, optimizers, devices and memory."""
