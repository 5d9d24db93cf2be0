"""The three stages of an update, and `guarded_step`, which runs them once."""
