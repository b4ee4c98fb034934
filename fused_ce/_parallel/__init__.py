"""Losses whose classes are split over ranks."""
