"""Gets a plan done on one device or many, on this machine or on a Ray cluster."""
