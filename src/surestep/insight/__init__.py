"""The diagnosis: which layer and line made a loss or a gradient not finite."""
