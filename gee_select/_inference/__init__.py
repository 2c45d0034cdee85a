"""Covariances, degrees of freedom, intervals and tests."""
