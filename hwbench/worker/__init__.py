"""One device in one process: typed requests in, results out."""
