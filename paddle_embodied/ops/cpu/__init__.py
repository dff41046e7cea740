"""The C++ kernels: building them, calling them, and running whole blocks as lists of them."""
