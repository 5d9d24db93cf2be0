"""One pass of a batch that changes nothing, and follows what is not finite. `rerun.py` puts it together."""
