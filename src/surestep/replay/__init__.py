"""What `Stepper.run` needs to run a window again, and to keep ranks with uneven data in step."""
