"""CUDA C++ kernels: a .cu file, and a .py file that chooses its build and launches it."""
