"""What every layer uses: names, dtypes, random state, device transfer and torch's private names."""
