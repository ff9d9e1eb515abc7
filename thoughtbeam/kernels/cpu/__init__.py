"""CPU kernels compiled with numba: shared-prefix attention, linear layers, RMSNorm and rotary embedding."""
