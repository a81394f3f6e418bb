"""Derivatives, and the router that every lookup goes through."""
