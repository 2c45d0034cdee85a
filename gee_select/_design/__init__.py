"""Rows, visits, patterns and chunks, and the regression problem on them. Arrays only."""
