"""One Triton source for every vendor. A kernel reads `device.limits`, never a vendor's name."""
