import hwbench

test_on_cpu = hwbench.conformance(backend="cpu", op="layer_norm")
test_simulated = hwbench.conformance(backend="npu", mode="sim", op="layer_norm")
test_on_cuda = hwbench.conformance(backend="cuda", op="layer_norm")
