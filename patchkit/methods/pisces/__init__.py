"""PISCES: erase a concept by editing the MLP vectors that carry it (Gur-Arieh et al. 2025, arXiv 2505.22586)."""
