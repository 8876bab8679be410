"""Training tasks of the video family."""
