"""Finding a data set's subjects and runs by their BIDS names."""
