"""Fiducial distributions."""
