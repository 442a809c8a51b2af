"""HIP C++ kernels: a .hip file over wave.h, and a .py file that launches it."""
