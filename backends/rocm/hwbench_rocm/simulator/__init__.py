"""An AMD GPU without one: HIP runs lane by lane on the CPU, and is compiled for the real chip."""
