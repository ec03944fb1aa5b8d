"""What the CUDA and C++ printers share."""
