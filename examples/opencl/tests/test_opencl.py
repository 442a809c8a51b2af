import hwbench

test_conformance = hwbench.conformance(backend="opencl")
