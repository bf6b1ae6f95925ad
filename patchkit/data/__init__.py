"""Reading data files as rows of named fields. Errors and reports name lines and columns, and never quote values."""
