"""Sets two sets of results against each other."""
