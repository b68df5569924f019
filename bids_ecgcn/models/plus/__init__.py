"""ecgcn-plus. `scorer` and what it imports run on numpy alone, so participant jobs can use them."""
