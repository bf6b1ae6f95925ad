"""FPGA and its extensions: forget memorized, private or toxic text, in a low-rank adapter."""
