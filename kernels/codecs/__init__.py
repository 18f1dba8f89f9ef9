"""The encode and decode kernels: one module, or one small package, for each format."""
