"""Reading what other tools and people wrote."""
