"""Decoding, resizing and encoding of videos and image sequences."""
