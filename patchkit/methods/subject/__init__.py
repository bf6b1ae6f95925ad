"""Subject erasure: remove what a model recalls about listed people, at the tokens of their names."""
