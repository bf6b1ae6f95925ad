"""People in a table: the scan that finds what a model leaks about them, and the target that erases it."""
