"""Runs a Triton kernel on the CPU, many programs at once, and checks what it does.

`rewriting` turns the kernel's source into calls to `language`. For each of Triton's builtins,
`tracing` asks Triton's own front end, once for each combination of types, which operations it
stands for. Those are the steps in `arithmetic`, `shapes`, `products` and `memory`, and each works
on a `Block`: one value for every program of a batch. `scheduling` forms the batches, and `races`
reads their log of accesses once the launch is over. Start at `execution`.
"""
