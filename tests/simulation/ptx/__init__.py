"""An interpreter for the PTX that Triton compiles, inline PTX included.

It follows the PTX ISA manual, https://docs.nvidia.com/cuda/parallel-thread-execution/. Comments
give the manual's sections. Whatever it does not know is refused when a kernel is loaded.
"""
