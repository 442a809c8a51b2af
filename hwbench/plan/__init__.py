"""From what the user named to the cases to run, each with its kernels."""
