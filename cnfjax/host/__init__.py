"""What host functions share: progress bars, and the kernel on NumPy arrays."""
