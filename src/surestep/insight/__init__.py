"""What a run is doing, and why it went wrong."""
