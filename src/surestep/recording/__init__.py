"""The recorder, its run log, and the page that is made from the log."""
