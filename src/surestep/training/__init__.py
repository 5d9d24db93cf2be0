"""The core of a stepper, and its parts."""
