"""SCALPEL: remove a capability with a low-rank adapter that makes right and wrong answers equally likely."""
