"""Two sets of results, and whether their difference is more than noise."""
