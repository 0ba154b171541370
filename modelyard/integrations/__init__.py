"""Bridges to other frameworks. Each module needs its extra."""
