"""NPO, SimNPO and RMU as patchkit methods, for comparison under the same verdict."""
