"""What differs between the groups: tests of edges, of pairs of networks and of the mean."""
